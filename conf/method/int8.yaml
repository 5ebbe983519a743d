# Matrices and their inputs as 8-bit integers, run by ONNX Runtime on a CPU
_target_: archlab.deploy.quantise.Int8
