# The three architectures on Chinese to English, at equal parameters: the docs' worked example.
question: With equal parameters, which architecture translates Chinese to English best?
metric: bleu
base:
  data: tatoeba
  dropout: 0.1
  batch.examples: 96
  trainer.max_steps: 800
cross:
  arch: [enc-dec, decoder-only, prefix]
match: {by: parameters, solve: depth}
tune: {lr: [0.005, 0.01, 0.02], widen: 1}
seeds: 3
