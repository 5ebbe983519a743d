# The five architectures of Raffel et al. 2020, table 2, from scratch on Multi30k, with L = 4.
# As there, they are not matched: a stack of L blocks has P parameters and costs M.
question: Do the five architectures of T5's table 2 keep their order without pretraining?
metric: bleu
base:
  data: multi30k
  trainer.max_steps: 600
arms:
  enc-dec: {arch: enc-dec, size.depth: 8}  # 2P, M
  shared: {arch: enc-dec, size.depth: 8, arch.shared: true}  # P, M
  half depth: {arch: enc-dec, size.depth: 4}  # P, M/2
  # The paper's language model learns each next token of the input and target, concatenated.
  causal: {arch: decoder-only, size.depth: 4, loss.on_source: true}  # P, M
  prefix: {arch: prefix, size.depth: 4}  # P, M
tune: {lr: [0.005, 0.01, 0.02], widen: 0}
seeds: 3
