"""Attention kernels. They differ in speed and memory use, not in result."""
