# @package _global_
# Generated documents whose facts recur, mostly further apart than the context: a test of memory.
defaults:
  - override /objective: causal-lm
  - override /tokenizer: word
data:
  _target_: archlab.data.facts.Facts
  keys: 12  # facts in a document
  pairs: 63  # key-value pairs in a document, two tokens each
  train_documents: 4000
  test_documents: 100  # and as many for validation
  context: 16  # tokens per example
batch:
  examples: ${unless:${.tokens},32}
  consecutive: true
