# One stack, bidirectional over the source and causal over the target.
_target_: archlab.model.architectures.PrefixDecoder
restart_positions: false  # true: the target counts positions from 0
