# BigBird: a block attends to its neighbours, the global blocks at the start, and random blocks.
_target_: archlab.model.patterns.bigbird.BigBird
window: 64  # tokens in a block
global_blocks: 2
random_blocks: 3
seed: 0  # of the random blocks
