# @package _global_
# Columns of CSV, TSV, JSON Lines or Parquet files, or of a saved `datasets` split.
data:
  _target_: archlab.data.sources.Table
  train: null
  val: null
  test: null
  source: ???  # a column's name, its 0-based index if there is no header, or a list to join
  target: ???  # a list of columns, or a column of lists, gives several references
  separator: " | "  # between source columns
  group: true  # val and test rows that give one source different targets are one example
  delimiter: null  # one character, or tab; null: auto-detect
  quoted: null  # whether quotation marks wrap cells; null: auto-detect
  encoding: utf-8
  holdout: null  # fraction of train held out for each missing split; null is 5%, capped
  max_length: 1024  # longer training pairs (source + target tokens) are skipped and counted
  subset: null  # train on only this many pairs, the same ones for every seed
  bleu_tokenize: null  # 13a, intl, zh, char or none; null: chosen by the references' script
