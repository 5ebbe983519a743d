# BART: restore a whole window whose sentences are shuffled and whose spans are masked.
_target_: archlab.data.objectives.denoising.Denoising
rate: 0.3  # the fraction of tokens that is masked
span: 3.0  # the mean of their spans' Poisson lengths
permute: true  # whether the sentences are shuffled
