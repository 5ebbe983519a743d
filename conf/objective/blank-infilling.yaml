# @package _global_
# GLM: predict the masked spans, in a random order, with two-dimensional positions.
defaults:
  - override /position: rope-2d
objective:
  _target_: archlab.data.objectives.blank_infilling.BlankInfilling
  rate: 0.15  # the fraction of tokens that is masked
  span: 3.0  # their spans' mean length
  shuffle: true  # false: the spans are predicted from left to right
