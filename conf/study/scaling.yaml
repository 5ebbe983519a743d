# A character-level language model at four widths, for a fitted scaling law.
question: How does the loss on Tiny Shakespeare fall as a decoder gets wider?
metric: bits_per_byte
base:
  data: tinyshakespeare
  objective: causal-lm
  arch: decoder-only
  data.context: 64
  size.depth: 2
  batch.examples: 16
  trainer.max_steps: 400
  validation.every_steps: 100
cross:
  size.width: [16, 32, 64, 128]
tune: {lr: [0.005, 0.015, 0.045], widen: 1}
seeds: 2
