# Reformer: queries and keys are shared, and a token attends to those that hash to its own bucket.
_target_: archlab.model.patterns.reformer.Reformer
window: 64  # within a bucket, a token attends to those less than this many positions away
buckets: 16
rounds: 2  # of hashing; a token attends to the union
seed: 0  # of the random rotations
