# Weights, gradients and optimiser state sharded over the devices.
defaults: [auto]
devices: auto
strategy: fsdp
