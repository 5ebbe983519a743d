"""Greedy search, sampling and beam search over one incremental decoding interface."""
