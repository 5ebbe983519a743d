# The most probable token at each step.
_target_: archlab.decoding.search.Greedy
repetition_penalty: 1.0
max_length: null  # tokens; null: a quarter more than the data's longest target
batch: 1024  # hypotheses per batch
precision: 32-true  # for likelihoods too
