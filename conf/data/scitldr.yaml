# @package _global_
# SciTLDR: a paper's abstract to a one-sentence summary, with several references.
data:
  _target_: archlab.data.sources.Table
  train: named:scitldr/train.jsonl
  val: named:scitldr/dev.jsonl
  test: named:scitldr/test.jsonl
  source: source  # [title,source] puts the title first
  target: target
  holdout: null  # fraction of train held out for each missing split; null is 5%, capped
  max_length: 4096  # longer training pairs (source + target tokens) are skipped and counted
  subset: null  # train on only this many pairs, the same ones for every seed
  bleu_tokenize: null  # 13a, intl, zh, char or none; null: chosen by the references' script
batch:
  examples: ${unless:${.tokens},16}
