# @package _global_
# Line-aligned files: train=DIR/train source=en target=de reads DIR/train.en and DIR/train.de.
data:
  _target_: archlab.data.sources.Parallel
  train: null
  val: null
  test: null
  source: ???
  target: ???
  encoding: utf-8
  holdout: null  # fraction of train held out for each missing split; null is 5%, capped
  max_length: 1024  # longer training pairs (source + target tokens) are skipped and counted
  subset: null  # train on only this many pairs, the same ones for every seed
  bleu_tokenize: null  # 13a, intl, zh, char or none; null: chosen by the references' script
