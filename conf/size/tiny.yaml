# About 0.8M non-embedding parameters: minutes on a CPU.
width: 128
depth: 4  # blocks over all stacks
heads: 4
kv_heads: null  # fewer than heads: grouped-query attention
ffn: null  # null: the parameters of a hidden layer of 4 * width
head_width: null  # null: width / heads
