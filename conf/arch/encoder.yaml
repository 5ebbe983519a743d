# One bidirectional stack that predicts masked tokens in place, as BERT does; it generates no text.
_target_: archlab.model.architectures.Encoder
