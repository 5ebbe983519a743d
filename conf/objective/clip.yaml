# @package _global_
# CLIP (Radford et al. 2021): match each source, an image or a text, with its own target.
defaults:
  - override /arch: encoder
objective:
  _target_: archlab.data.objectives.contrastive.Clip
  pooling: mean  # or first
  projection: linear  # or none, tanh, mlp
  keep_projection: true  # false: it is used only in training
  towers: 2  # 1: sources and targets share the stack and the projection
  temperature: 0.07  # initial value
  min_temperature: 0.01  # null: the temperature is not learned
  score: auto  # retrieval; or reverse-retrieval, probe
  probe_examples: 10000  # maximum training rows for the linear probe
