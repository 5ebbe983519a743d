# Remove the least important attention heads and feed-forward neurons.
_target_: archlab.deploy.pruning.Prune
heads: 0.3  # the minimum fraction to prune
neurons: 0.3
by: gradient  # or magnitude
examples: 512  # of the training data, for ranking by gradient
steps: 0  # of recovery training
lr: null  # its learning rate; null: a fifth of the original's
distill: true  # distil from the original model during recovery
