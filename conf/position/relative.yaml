# T5's learned bias on attention logits, by distance bucket.
_target_: archlab.model.position.Relative
buckets: 32
max_distance: 128
