# @package _global_
# Tiny Shakespeare by characters; the last tenth is held out, half for val and half for test.
defaults:
  - override /objective: prefix-lm
  - override /tokenizer: char
data:
  _target_: archlab.data.sources.Text
  train: named:tinyshakespeare/input.txt
  val: null
  test: null
  context: 256  # tokens per example
  documents: null  # file, or a pattern for the line that starts one; null: a split is one document
  holdout: null  # fraction of train held out for each missing split; null is 5%, capped
  bleu_tokenize: null  # 13a, intl, zh, char or none; null: chosen by the references' script
batch:
  examples: ${unless:${.tokens},16}
