# As swiglu, with a gelu-tanh gate: T5 1.1 and Flan-T5.
_target_: archlab.model.ffn.Geglu
