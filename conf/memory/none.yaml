# No memory: each example is independent.
_target_: archlab.model.memory.memory.Memory
