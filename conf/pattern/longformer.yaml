# Longformer: a sliding window, and global tokens at the start of each example.
_target_: archlab.model.patterns.longformer.Longformer
window: 128  # a token attends to those less than this many positions away
global_tokens: 16
