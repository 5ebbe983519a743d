# @package _global_
# Multi30k lower-cased and tokenised, as most papers score it.
data:
  _target_: archlab.data.sources.Parallel
  train: named:multi30k/tok/train
  val: named:multi30k/tok/val
  test: named:multi30k/tok/test2016
  source: en
  target: de
  holdout: null  # fraction of train held out for each missing split; null is 5%, capped
  max_length: 1024  # longer training pairs (source + target tokens) are skipped and counted
  subset: null  # train on only this many pairs, the same ones for every seed
  bleu_tokenize: none  # 13a, intl, zh, char or none; null: chosen by the references' script
trainer:
  max_steps: 1500
