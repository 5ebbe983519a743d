# One process on the CPU.
defaults: [auto]
accelerator: cpu
