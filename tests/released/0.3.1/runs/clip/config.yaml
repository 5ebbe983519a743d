init: null
model:
  bias: false
  qk_norm: false
  tie_embeddings: true
  embedding_norm: false
  norm_eps: null
  head: plain
  attention_dropout: 0.0
  initialisation: zero
  pruned: null
tokens:
  before: []
  after: []
  start: null
  vocabulary: null
loss:
  label_smoothing: 0.0
  on_source: false
distill:
  teacher: null
  soft: 0.5
  temperature: 1.0
  hidden: 0.0
  trust: false
batch:
  examples: 8
  tokens: null
  accumulate: 1
  consecutive: false
validation:
  every_steps: 8
  average: null
checkpoint:
  every_steps: null
  every_seconds: 300
gradient_checkpointing: 0
compile: auto
dropout: 0.0
seed: 0
out: runs/clip
arch:
  _target_: archlab.model.architectures.Encoder
norm:
  _target_: archlab.model.norm.PreNorm
  kind: layer
  residual_scale: 1.0
position:
  _target_: archlab.model.position.Rotary
  base: 10000.0
attention:
  _target_: archlab.model.kernels.auto.Auto
pattern:
  _target_: archlab.model.patterns.pattern.Pattern
ffn:
  _target_: archlab.model.ffn.Relu
stack:
  _target_: archlab.model.stack.Stack
memory:
  _target_: archlab.model.memory.memory.Memory
vision:
  _target_: archlab.model.vision.vision.Vision
size:
  width: 8
  depth: 2
  heads: 2
  kv_heads: null
  ffn: null
  head_width: null
tokenizer:
  _target_: archlab.data.tokenizer.Char
  vocab_size: 16000
optim:
  _target_: archlab.training.optim.Muon
  lr: 0.05
  warmup: 0.05
  decay: linear
  final_lr: 0.0
  weight_decay: 0.1
  betas:
  - 0.9
  - 0.98
  clip: 1.0
  momentum: 0.9
objective:
  _target_: archlab.data.objectives.contrastive.Clip
  pooling: mean
  projection: linear
  keep_projection: true
  towers: 2
  temperature: 0.07
  min_temperature: 0.01
  score: auto
  probe_examples: 10000
decode:
  _target_: archlab.decoding.search.Greedy
  repetition_penalty: 1.0
  max_length: null
  batch: 1024
  precision: 32-true
trainer:
  accelerator: cpu
  devices: 1
  num_nodes: 1
  strategy: auto
  precision: 32-true
  max_steps: 24
  enable_progress_bar: true
logger:
  _target_: archlab.training.logger.Logger
launcher:
  _target_: archlab.launch.local.Local
  parallel: auto
data:
  _target_: archlab.data.sources.Table
  train: pairs.csv
  val: null
  test: null
  source: source
  target: target
  separator: ' | '
  group: true
  delimiter: null
  quoted: null
  encoding: utf-8
  holdout: null
  max_length: 1024
  subset: null
  bleu_tokenize: null
choices:
  arch: encoder
  attention: auto
  data: table
  decode: greedy
  ffn: relu
  launcher: local
  logger: csv
  memory: none
  norm: pre
  objective: clip
  optim: muon
  pattern: full
  position: rope
  preset: null
  size: tiny
  stack: plain
  tokenizer: char
  trainer: auto
  vision: none
