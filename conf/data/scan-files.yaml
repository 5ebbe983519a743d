# @package _global_
# SCAN's published files; the simple split by default.
data:
  _target_: archlab.data.generated.ScanFiles
  train: named:scan/simple_split/tasks_train_simple.txt
  val: null
  test: named:scan/simple_split/tasks_test_simple.txt
  holdout: null  # fraction of train held out for each missing split; null is 5%, capped
  max_length: 1024  # longer training pairs (source + target tokens) are skipped and counted
  subset: null  # train on only this many pairs, the same ones for every seed
  bleu_tokenize: null  # 13a, intl, zh, char or none; null: chosen by the references' script
trainer:
  max_steps: 600
