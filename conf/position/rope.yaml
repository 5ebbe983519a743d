# Rotary embeddings of queries and keys.
_target_: archlab.model.position.Rotary
base: 10000.0
