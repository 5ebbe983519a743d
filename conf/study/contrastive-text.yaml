# Find each English sentence's German translation among 1,000. Only clip is trained on the pairs.
question: Does each contrastive objective retrieve translations better than an untrained encoder?
metric: recall10
base:
  data: multi30k-tok
  tokenizer.vocab_size: 1000
  size.width: 256
  size.depth: 1
  size.ffn: 64
  validation.every_steps: 30
arms:
  untrained, zero: {objective: simcse, trainer.max_steps: 0}
  untrained, xavier: {objective: simcse, trainer.max_steps: 0, model.initialisation: xavier}
  simcse:
    objective: simcse
    objective.temperature: 0.1
    trainer.max_steps: 30
  simcse, under Muon: {objective: simcse, optim: muon, optim.lr: 0.01, trainer.max_steps: 30}
  moco:
    objective: moco
    objective.projection: none
    objective.temperature: 0.1
    objective.momentum: 0.9
    objective.queue: 256
    optim: adamw
    optim.lr: 0.0002
    trainer.max_steps: 60
  clip: {objective: clip, objective.towers: 1, trainer.max_steps: 60}
seeds: 3
