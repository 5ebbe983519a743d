# The Memorizing Transformer: one block also attends to the nearest keys of earlier segments.
_target_: archlab.model.memory.knn.Knn
size: 8192  # tokens in memory
neighbours: 32
layer: null  # that block's index; null: at three quarters of the depth
length: 0  # tokens of Transformer-XL recurrence, in all blocks
