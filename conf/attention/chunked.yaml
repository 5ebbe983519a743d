# Attention in query chunks: memory linear in length.
_target_: archlab.model.kernels.chunked.Chunked
queries: 256
