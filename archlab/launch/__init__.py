"""Launchers, which run jobs locally, under torchrun or srun, or through Slurm."""
