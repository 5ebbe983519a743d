# One CUDA GPU.
defaults: [auto]
accelerator: gpu
