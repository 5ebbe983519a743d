# A student beside the same student trained alone. First train its teacher, an enc-dec:
#   python -m archlab.train data=multi30k out=runs/teacher
question: Does a small decoder translate better when an encoder-decoder teaches it?
metric: chrf
base:
  data: multi30k
  arch: decoder-only
  size.width: 64
  size.depth: 2
  optim.lr: 0.04
  trainer.max_steps: 200
  validation.every_steps: 200
  distill.soft: 0.9
  distill.temperature: 2
arms:
  alone:
  soft labels: distill.teacher=runs/teacher
  soft labels and states: distill.teacher=runs/teacher distill.hidden=2
seeds: 3
