# Transformer-XL: each block also attends to its inputs from earlier segments of the document.
_target_: archlab.model.memory.xl.Xl
length: 256  # tokens in memory
