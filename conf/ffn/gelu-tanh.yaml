# A two-layer MLP with tanh-approximated GELU, as in GPT-2.
_target_: archlab.model.ffn.TanhGelu
