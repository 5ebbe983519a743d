# FlexAttention, block-sparse; trains on a GPU only.
_target_: archlab.model.kernels.flex.Flex
