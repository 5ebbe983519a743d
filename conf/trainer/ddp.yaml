# A model replica on each device.
defaults: [auto]
devices: auto
strategy: ddp
