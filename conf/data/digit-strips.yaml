# @package _global_
# Read a generated image of several noisy digits: [ 4  07 ] -> 407.
defaults:
  - override /vision: vit
  - override /tokenizer: char
data:
  _target_: archlab.data.digits.DigitStrips
  train_lengths: [2, 5]  # digits: one length, or [shortest, longest], up to 6
  test_lengths: null  # null is the same as in training
  train_examples: 20000
  test_examples: 1000  # and as many for validation
  noise: 0.1  # its standard deviation, where full intensity is 1
vision:
  size: [16, 64]
  channels: 1
batch:
  examples: ${unless:${.tokens},32}
trainer:
  max_steps: 500
