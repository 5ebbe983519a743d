"""Studies: planning sets of runs, checking them before training, and comparing their results."""
