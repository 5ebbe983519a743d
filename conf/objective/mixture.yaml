# UL2: a mixture of sequential, regular and extreme denoisers, each after its mode token.
_target_: archlab.data.objectives.mixture.Mixture
shares: [0.5, 0.25, 0.25]  # of windows: sequential, regular, extreme; as in U-PaLM
suffix: 0.25  # sequential: the mean fraction of the window that is predicted
regular: [[3, 0.15], [8, 0.15]]  # each denoiser's mean span and rate
extreme: [[3, 0.5], [8, 0.5], [64, 0.15], [64, 0.5]]
