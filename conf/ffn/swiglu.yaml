# A gated feed-forward layer; 2/3 as wide unless size.ffn is given.
_target_: archlab.model.ffn.Swiglu
