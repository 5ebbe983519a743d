# No quantisation: float32 in ONNX Runtime, to separate the runtime's gain from int8's and int4's
_target_: archlab.deploy.quantise.Graphed
