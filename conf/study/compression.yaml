# Architecture by compression: the quality retained, and the serving cost.
question: Which architecture serves best, once it is quantised or pruned?
metric: bleu
base:
  data: multi30k
  trainer.max_steps: 350
  validation.every_steps: 350
cross:
  arch: [enc-dec, decoder-only, prefix]
match: parameters
compress:
  onnx:  # float32 in the runtime of int8 and int4, to separate its gain from theirs
  int8:
  int4:
  prune: {method.steps: 40}
timed: {threads: 1, examples: 50}
seeds: 3
