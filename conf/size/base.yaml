# About 38M non-embedding parameters: the 2017 base model's shape.
width: 512
depth: 12  # blocks over all stacks
heads: 8
kv_heads: null  # fewer than heads: grouped-query attention
ffn: null  # null: the parameters of a hidden layer of 4 * width
head_width: null  # null: width / heads
