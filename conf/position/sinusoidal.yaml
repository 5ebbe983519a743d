# Fixed sinusoids added to embeddings that are scaled by sqrt(width).
_target_: archlab.model.position.Sinusoidal
base: 10000.0
