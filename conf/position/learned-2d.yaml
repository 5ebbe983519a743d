# GLM's two learned embeddings: for the index in the source, and the index within a span.
_target_: archlab.model.two_dimensional.Learned2D
max_length: 512
