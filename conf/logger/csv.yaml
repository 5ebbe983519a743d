# Only metrics.csv, which every run writes.
_target_: archlab.training.logger.Logger
