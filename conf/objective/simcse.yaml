# @package _global_
# Unsupervised SimCSE (Gao et al. 2021): match each text with itself under other dropout masks.
defaults:
  - override /arch: encoder
  - override /optim: adamw
objective:
  _target_: archlab.data.objectives.contrastive.SimCSE
  pooling: mean  # or first
  projection: none  # or linear, tanh, mlp
  keep_projection: false  # false: it is used only in training
  temperature: 0.05
  deletion: 0.0  # the fraction of tokens deleted from each view
  score: auto  # retrieval for text, probe for images; or reverse-retrieval
  probe_examples: 10000  # maximum training rows for the linear probe
dropout: 0.1
optim:
  lr: 0.0001  # the loss is near zero from the start, so large steps only degrade the encoder
