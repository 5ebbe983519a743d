# Variable-length FlashAttention, on a GPU in bf16.
_target_: archlab.model.kernels.flash.Flash
