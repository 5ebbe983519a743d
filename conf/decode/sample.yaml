# Sample tokens from the model's distribution.
defaults: [greedy]
_target_: archlab.decoding.search.Sample
temperature: 1.0
top_k: null
top_p: 1.0
