# One token for each common word; other words fall back to bytes.
_target_: archlab.data.tokenizer.Word
vocab_size: 16000  # at most, with the 256 bytes and 2 special tokens
