# T5: spans of running text are replaced by sentinels, and the target lists them.
_target_: archlab.data.objectives.span_corruption.SpanCorruption
rate: 0.15  # the fraction of tokens that is masked
span: 3.0  # their spans' mean length
