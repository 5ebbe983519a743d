init: null
model:
  bias: false
  qk_norm: false
  tie_embeddings: true
  embedding_norm: false
  norm_eps: null
  head: scaled
  attention_dropout: 0.0
  initialisation: lecun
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
dropout: 0.1
seed: 0
out: runs/relative-shared
arch:
  _target_: archlab.model.architectures.EncoderDecoder
  encoder_depth: null
  decoder_depth: null
  shared: true
norm:
  _target_: archlab.model.norm.PreNorm
  kind: rms
  residual_scale: 1.0
position:
  _target_: archlab.model.position.Relative
  buckets: 32
  max_distance: 128
attention:
  _target_: archlab.model.kernels.auto.Auto
pattern:
  _target_: archlab.model.patterns.pattern.Pattern
ffn:
  _target_: archlab.model.ffn.Geglu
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
  _target_: archlab.data.objectives.seq2seq.Seq2Seq
decode:
  _target_: archlab.decoding.beam.Beam
  repetition_penalty: 1.0
  max_length: null
  batch: 1024
  precision: 32-true
  beams: 5
  length_penalty: 1.0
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
  arch: enc-dec
  attention: auto
  data: table
  decode: beam
  ffn: geglu
  launcher: local
  logger: csv
  memory: none
  norm: pre
  objective: seq2seq
  optim: muon
  pattern: full
  position: relative
  preset: t5
  size: tiny
  stack: plain
  tokenizer: char
  trainer: auto
  vision: none
