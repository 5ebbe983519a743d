# A mixture of experts, each a feed-forward layer of size.ffn: Switch, or with top=2 GLaM.
_target_: archlab.model.experts.Experts
experts: 8
top: 1  # experts for each token
expert: relu  # or gelu, swiglu, geglu
every: 2  # experts in every nth block, counted back from a stack's last; the others are dense
balance: 0.01  # the weight of each layer's load-balancing loss
balance_over: example  # or batch, which makes results depend on accumulation and devices
capacity: null  # capacity factor in training, such as 1.25; null drops no tokens
