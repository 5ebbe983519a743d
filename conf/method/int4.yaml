# Matrices as 4-bit integers, run by ONNX Runtime on a CPU
_target_: archlab.deploy.quantise.Int4
block: 64  # weights that share a scale: 16, 32, 64, 128 or 256
