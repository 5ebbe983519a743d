# Byte-level byte-pair encoding, learnt from the training split; lossless.
_target_: archlab.data.tokenizer.Bpe
vocab_size: 4000  # at most, with the 256 bytes and 2 special tokens
