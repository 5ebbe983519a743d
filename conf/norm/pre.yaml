# x + f(norm(x)), and a norm after the last block.
_target_: archlab.model.norm.PreNorm
kind: layer  # or rms
residual_scale: 1.0  # multiplies f
