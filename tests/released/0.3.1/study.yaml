base: data=table data.train=pairs.csv data.source=source data.target=target tokenizer=char size.width=8 size.depth=2 size.heads=2 batch.examples=8 trainer.max_steps=24 validation.every_steps=8 trainer.accelerator=cpu trainer.precision=32-true
cross:
  arch: [enc-dec, prefix]
match: {by: flops, solve: steps}
tune: {lr: [0.02, 0.1], widen: 0}
seeds: 2
