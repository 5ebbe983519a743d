# A two-layer MLP with GELU.
_target_: archlab.model.ffn.Gelu
