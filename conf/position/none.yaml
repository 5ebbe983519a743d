# No position signal beyond the causal mask.
_target_: archlab.model.position.NoPosition
