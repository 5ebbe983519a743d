# Processes on this machine.
_target_: archlab.launch.local.Local
parallel: auto  # concurrent jobs; auto: as many as there are GPUs for, and one on a CPU
