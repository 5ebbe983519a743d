# One causal stack over the source, then the target.
_target_: archlab.model.architectures.DecoderOnly
restart_positions: false  # true: the target counts positions from 0
