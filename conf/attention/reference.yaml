# Naive attention over the whole batch: slow, for checking.
_target_: archlab.model.kernels.reference.Reference
