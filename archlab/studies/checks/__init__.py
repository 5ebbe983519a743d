"""Preflight checks of a run: data, attention masks, information leaks and cost."""
