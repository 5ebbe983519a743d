# @package _global_
# Add two numbers of equally many digits: 4 7 + 8 5 -> 1 3 2.
data:
  _target_: archlab.data.generated.Addition
  train_lengths: [1, 5]  # one length, or [shortest, longest]
  test_lengths: null  # null is the same as in training
  train_examples: 50000
  test_examples: 1000
  holdout: null  # fraction of train held out for each missing split; null is 5%, capped
  max_length: 1024  # longer training pairs (source + target tokens) are skipped and counted
  bleu_tokenize: null  # 13a, intl, zh, char or none; null: chosen by the references' script
