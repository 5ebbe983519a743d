# Three architectures on SCAN, in minutes on a CPU and with nothing to download.
question: With equal parameters, which architecture learns SCAN best from a short training?
metric: exact_match
base:
  data: scan
  size.width: 64
  batch.examples: 32
  trainer.max_steps: 300
  validation.every_steps: 30
  launcher.parallel: 2
cross:
  arch: [enc-dec, decoder-only, prefix]
match: {by: parameters, solve: width}
tune: {lr: [0.004, 0.012, 0.036], widen: 1}
seeds: 3
