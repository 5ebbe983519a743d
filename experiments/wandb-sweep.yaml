# A W&B sweep over optimiser settings and position schemes, judged on validation alone.
#   wandb sweep --project archlab experiments/wandb-sweep.yaml
#   wandb agent SWEEP_ID
program: archlab.train
method: bayes
run_cap: 40
metric: {name: val/nll, goal: minimize}
parameters:
  position: {values: [rope, alibi, relative]}
  optim.lr: {distribution: log_uniform_values, min: 0.001, max: 0.05}
  optim.warmup: {values: [0.02, 0.05, 0.2]}
  dropout: {values: [0.0, 0.1]}
command:
  - ${env}
  - ${interpreter}
  - -m
  - ${program}
  - data=scan
  - arch=prefix
  - logger=wandb
  - ${args_no_hyphens}
