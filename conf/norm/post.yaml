# norm(x + f(x)), as in the 2017 Transformer.
_target_: archlab.model.norm.PostNorm
kind: layer  # or rms
residual_scale: 1.0  # multiplies f
