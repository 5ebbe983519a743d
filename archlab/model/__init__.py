"""The block library and the three architectures.

Shapes: B examples, S source tokens, T target tokens, N tokens of one stack, Q queries, K keys,
d the width, H heads, G key-value heads, D the head dimension, V the vocabulary size.
"""
