# About 300M non-embedding parameters.
width: 1024
depth: 24  # blocks over all stacks
heads: 16
kv_heads: null  # fewer than heads: grouped-query attention
ffn: null  # null: the parameters of a hidden layer of 4 * width
head_width: null  # null: width / heads
