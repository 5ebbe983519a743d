# A learned embedding for each position.
_target_: archlab.model.position.Learned
max_length: 512
