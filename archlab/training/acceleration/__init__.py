"""torch.compile, CUDA graphs and CPU threads."""
