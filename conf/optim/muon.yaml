# Muon for the blocks' matrices, AdamW for the rest.
defaults: [adamw]
_target_: archlab.training.optim.Muon
lr: 0.01
warmup: 0.05
momentum: 0.9
