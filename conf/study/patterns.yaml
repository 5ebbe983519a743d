# Quality against cost by attention pattern. A source token attends to about 64 of 256 keys.
question: At about 64 keys a token, which attention pattern still finds eight facts among 256 tokens?
metric: nll
base:
  data: recall
  data.train_examples: 4000
  data.test_examples: 200
  arch: prefix
  size.width: 64
  size.depth: 2
  batch.examples: 8
  trainer.max_steps: 400
  validation.every_steps: 100
arms:
  full:
  window: pattern=window pattern.window=32
  longformer: pattern=longformer pattern.window=24 pattern.global_tokens=16
  bigbird: pattern=bigbird pattern.window=8
  reformer: pattern=reformer pattern.window=16 pattern.buckets=8
  enc-dec full: arch=enc-dec
  enc-dec window: arch=enc-dec pattern=window pattern.window=32
  enc-dec linformer: arch=enc-dec pattern=linformer pattern.rank=64 pattern.max_length=256
seeds: 3
