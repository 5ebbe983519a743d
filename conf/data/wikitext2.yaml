# @package _global_
# Reduced WikiText-2: trains on its validation file. docs/data.md gives the full setting.
defaults:
  - override /objective: prefix-lm
data:
  _target_: archlab.data.sources.Text
  train: named:wikitext2/valid.txt
  val: null
  test: named:wikitext2/test.txt
  context: 256  # tokens per example
  documents: null  # file, or a pattern for the line that starts one; null: a split is one document
  holdout: null  # fraction of train held out for each missing split; null is 5%, capped
  bleu_tokenize: null  # 13a, intl, zh, char or none; null: chosen by the references' script
batch:
  examples: ${unless:${.tokens},16}
