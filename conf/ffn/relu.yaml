# A two-layer MLP with ReLU.
_target_: archlab.model.ffn.Relu
