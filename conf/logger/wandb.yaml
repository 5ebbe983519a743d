# Weights & Biases, beside metrics.csv.
_target_: archlab.training.wandb.Wandb
project: archlab
entity: null  # a user or team; null: your default
mode: auto  # online if there is a key, and else offline; or offline
