# Beam search with length normalisation.
defaults: [greedy]
_target_: archlab.decoding.beam.Beam
beams: 5
length_penalty: 1.0
