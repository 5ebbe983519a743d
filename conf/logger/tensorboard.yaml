# TensorBoard event files in the run's directory, beside metrics.csv.
_target_: archlab.training.tensorboard.TensorBoard
