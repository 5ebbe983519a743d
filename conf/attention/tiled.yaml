# Tiled matrix multiplications: trains short examples fastest on a CPU.
_target_: archlab.model.kernels.tiled.Tiled
