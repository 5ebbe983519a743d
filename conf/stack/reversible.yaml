# Reformer's reversible blocks: activation memory does not grow with depth.
_target_: archlab.model.reversible.Reversible
