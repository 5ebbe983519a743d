# AdamW for every parameter.
_target_: archlab.training.optim.AdamW
lr: 0.003
warmup: 0.1  # steps, or a fraction of the run if below 1
decay: linear  # or cosine, inverse-sqrt, constant
final_lr: 0.0  # as a fraction of lr, under linear and cosine decay
weight_decay: 0.1  # on matrices
betas: [0.9, 0.98]
clip: 1.0  # the maximum gradient norm; null is off
