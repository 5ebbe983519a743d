# @package _global_
# E2E: a restaurant's attributes to a description, with several references.
data:
  _target_: archlab.data.sources.Table
  train: named:e2e/e2e-dataset.zip/trainset.csv
  val: named:e2e/e2e-dataset.zip/devset.csv
  test: named:e2e/e2e-dataset.zip/testset_w_refs.csv
  source: mr
  target: ref
  holdout: null  # fraction of train held out for each missing split; null is 5%, capped
  max_length: 1024  # longer training pairs (source + target tokens) are skipped and counted
  subset: null  # train on only this many pairs, the same ones for every seed
  bleu_tokenize: null  # 13a, intl, zh, char or none; null: chosen by the references' script
trainer:
  max_steps: 1500
