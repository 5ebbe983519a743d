# A linear probe on scikit-learn's digits. Only clip is trained on the labels, as captions.
question: Does each contrastive objective give a linear probe better vectors than an untrained encoder?
metric: probe_accuracy
base:
  data: digits
  size.width: 64
  size.depth: 2
  size.heads: 2
  objective.score: probe
  validation.every_steps: 200
arms:
  untrained, zero: {objective: moco, trainer.max_steps: 0}
  untrained, xavier: {objective: moco, trainer.max_steps: 0, model.initialisation: xavier}
  simcse: {objective: simcse, optim: muon, optim.lr: 0.01, trainer.max_steps: 200}
  moco: {objective: moco, trainer.max_steps: 400}
  clip: {objective: clip, trainer.max_steps: 200}
seeds: 3
