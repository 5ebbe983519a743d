# About 6M non-embedding parameters.
width: 256
depth: 8  # blocks over all stacks
heads: 4
kv_heads: null  # fewer than heads: grouped-query attention
ffn: null  # null: the parameters of a hidden layer of 4 * width
head_width: null  # null: width / heads
