# @package _global_
# MoCo (He et al. 2020, with v2's head): match two augmented views, against a queue of old keys.
defaults:
  - override /arch: encoder
objective:
  _target_: archlab.data.objectives.contrastive.MoCo
  pooling: mean  # or first
  projection: mlp  # or none, linear, tanh
  keep_projection: false  # false: it is used only in training
  temperature: 0.2
  momentum: 0.99  # of the key encoder
  queue: 1024  # keys
  deletion: 0.2  # text: the fraction of tokens deleted from each view
  crop: 0.6  # images: the minimum fraction of the area that a view keeps
  rotation: 15  # the maximum, in degrees
  flip: false  # flip half of the views
  jitter: 0.4  # the maximum change in brightness and contrast
  score: auto  # retrieval for text, probe for images; or reverse-retrieval
  probe_examples: 10000  # maximum training rows for the linear probe
