# BERT: predict chosen tokens of running text in place. Needs arch=encoder.
_target_: archlab.data.objectives.masked_lm.MaskedLM
rate: 0.15  # the fraction of tokens that is chosen
masked: 0.8  # of those, the fraction that is masked
replaced: 0.1  # and the fraction that becomes a random token; the rest are unchanged
