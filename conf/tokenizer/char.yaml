# One token for each character seen in training; others fall back to bytes.
_target_: archlab.data.tokenizer.Char
vocab_size: 16000  # at most, with the 256 bytes and 2 special tokens
