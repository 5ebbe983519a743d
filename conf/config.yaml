# One run. Data is composed late, so that it can override the budget, objective and tokenizer.
defaults:
  - _self_
  - arch: enc-dec
  - norm: pre
  - position: rope
  - attention: auto
  - pattern: full
  - ffn: relu
  - stack: plain
  - memory: none
  - vision: none
  - size: tiny
  - tokenizer: bpe
  - optim: muon
  - objective: seq2seq
  - decode: greedy
  - trainer: auto
  - logger: csv
  - launcher: local
  - data: scan
  - preset: null

init: null  # start from trained weights: a run's directory, or hf:NAME
model:
  bias: false
  qk_norm: false
  tie_embeddings: true
  embedding_norm: false  # a norm before the first block
  norm_eps: null  # null: 1e-5 for layer norms, 1e-6 for rms
  head: plain  # or scaled (T5), dense (BERT)
  attention_dropout: 0.0
  initialisation: zero  # or normal, xavier, lecun
  pruned: null  # the remaining heads and neurons; archlab.compress sets it
tokens:  # the special tokens that a pretrained model expects, as lists of ids; init sets them
  before: []  # the source
  after: []
  start: null  # the decoder's first input; null: the start token; []: the source's last token
  vocabulary: null
loss:
  label_smoothing: 0.0
  on_source: false  # decoder-only: also learn to predict the source
distill:
  teacher: null  # learn from a trained model too: a run's directory, or hf:NAME
  soft: 0.5  # the weight of the soft-label loss; the hard labels have 1 - soft
  temperature: 1.0
  hidden: 0.0  # the weight of the loss on its last hidden states
  trust: false  # allow a teacher whose config names code outside archlab
batch:
  examples: ${unless:${.tokens},64}  # in each optimiser step, over all devices
  tokens: null  # the alternative: about this many source and target tokens
  accumulate: 1  # micro-batches that each device's local batch is split into
  consecutive: false  # running text: each example continues the last step's; a memory needs it
validation:
  every_steps: null  # null: ten times in the run
  average: null  # keep the mean of the weights at the last N validations; null: keep the best
checkpoint:
  every_steps: null
  every_seconds: 300
gradient_checkpointing: 0  # recompute every nth block; 0 is off
compile: auto  # torch.compile; auto: on a GPU, if the run is long enough to amortise it
dropout: 0.0  # on embeddings and residual branches
seed: 0
out: null  # the run's directory, or a sweep's parent directory; null: under runs/, named by the config
