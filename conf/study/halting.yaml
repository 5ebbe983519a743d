# Universal Transformers that take one step, four, or up to four with per-token halting.
question: Does halting keep the loss of four steps for fewer FLOPs?
metric: nll
base:
  data: scan
  stack: universal
  size.width: 48
  size.depth: 8  # four steps in the encoder, and four in the decoder
  batch.examples: 24
  trainer.max_steps: 300
  validation.every_steps: 150
  decode.max_length: 1  # the likelihood is what is compared
arms:
  4 steps: stack.halting=false
  1 step: stack.halting=false size.depth=2
  ponder cost 0.01: stack.ponder_cost=0.01
  ponder cost 0.1: stack.ponder_cost=0.1
seeds: 3
