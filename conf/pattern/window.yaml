# A sliding window over nearby tokens.
_target_: archlab.model.patterns.window.Window
window: 128  # a token attends to those less than this many positions away
