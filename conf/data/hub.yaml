# @package _global_
# Columns of a data set on the Hugging Face Hub.
data:
  _target_: archlab.data.hub.Hub
  name: ???
  config: null
  revision: null
  train: train  # the set's own split names; null holds out val or test from train
  val: validation
  test: test
  source: ???  # a column's name, its 0-based index if there is no header, or a list to join
  target: ???  # a list of columns, or a column of lists, gives several references
  separator: " | "  # between source columns
  group: false  # val and test rows that give one source different targets are one example
  holdout: null  # fraction of train held out for each missing split; null is 5%, capped
  max_length: 1024  # longer training pairs (source + target tokens) are skipped and counted
  subset: null  # train on only this many pairs, the same ones for every seed
  bleu_tokenize: null  # 13a, intl, zh, char or none; null: chosen by the references' script
