# @package _global_
# SCAN commands to actions, generated from the published grammar.
data:
  _target_: archlab.data.generated.Scan
  split: simple  # simple, length or add-jump
  holdout: null  # fraction of train held out for each missing split; null is 5%, capped
  max_length: 1024  # longer training pairs (source + target tokens) are skipped and counted
  bleu_tokenize: null  # 13a, intl, zh, char or none; null: chosen by the references' script
trainer:
  max_steps: 600
