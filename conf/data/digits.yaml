# @package _global_
# Classify the digit in each of scikit-learn's 1,797 handwritten images of 8 by 8 pixels.
defaults:
  - override /vision: vit
  - override /tokenizer: char
data:
  _target_: archlab.data.digits.Digits
  holdout: 0.1  # fraction of train held out for validation
  subset: null  # train on only this many images, the same ones for every seed
vision:
  size: 8
  channels: 1
  patch: 2
trainer:
  max_steps: 300
