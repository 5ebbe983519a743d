# @package _global_
# Tatoeba sentences, Chinese to English; source=0 target=1 is the other way.
data:
  _target_: archlab.data.sources.Table
  train: named:tatoeba/cmn.txt
  val: null
  test: null
  source: 1
  target: 0
  delimiter: tab
  quoted: false
  holdout: null  # fraction of train held out for each missing split; null is 5%, capped
  max_length: 1024  # longer training pairs (source + target tokens) are skipped and counted
  subset: null  # train on only this many pairs, the same ones for every seed
  bleu_tokenize: null  # 13a, intl, zh, char or none; null: chosen by the references' script
trainer:
  max_steps: 2000
