# Linformer: the encoder's keys and values, projected along the source to a fixed number.
_target_: archlab.model.patterns.linformer.Linformer
rank: 64  # keys and values after the projection
max_length: 512  # of a source, in tokens; each position has its own parameters
