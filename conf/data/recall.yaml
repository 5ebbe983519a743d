# @package _global_
# Find each key's value in a long source: . Bc . . . Af . . -> Af Bc.
data:
  _target_: archlab.data.recall.Recall
  keys: 8
  values: 8
  train_lengths: 256  # of the source, in words: one length, or [shortest, longest]
  test_lengths: null  # null is the same as in training
  train_examples: 10000
  test_examples: 500
  holdout: null  # fraction of train held out for each missing split; null is 5%, capped
  max_length: 8192  # longer training pairs (source + target tokens) are skipped and counted
  bleu_tokenize: null  # 13a, intl, zh, char or none; null: chosen by the references' script
