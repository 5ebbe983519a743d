# PyTorch's fused attention on one row per example.
_target_: archlab.model.kernels.sdpa.Sdpa
