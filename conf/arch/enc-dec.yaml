# A bidirectional encoder, and a causal decoder with cross-attention.
_target_: archlab.model.architectures.EncoderDecoder
encoder_depth: null  # null: the remaining blocks of size.depth, half by default
decoder_depth: null
shared: false  # one set of self-attention and feed-forward weights for both stacks
