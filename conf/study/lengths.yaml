# Position scheme by architecture, tested to twice the training length (Kazemnejad et al. 2023).
# Validation has the training lengths only, so model selection never uses longer strings.
question: Which position scheme lets each architecture copy strings longer than it has seen?
metric: exact_match
base:
  data: copy
  data.train_lengths: [1, 8]
  data.test_lengths: [1, 16]
  data.train_examples: 30000
  data.test_examples: 800
  data.holdout: 0.02
  size.width: 64
  optim.lr: 0.02
  batch.examples: 32
  trainer.max_steps: 700
  validation.every_steps: 175
cross:
  arch: [decoder-only, prefix, enc-dec]
  position: [none, sinusoidal, learned, rope, alibi, relative]
seeds: 3
