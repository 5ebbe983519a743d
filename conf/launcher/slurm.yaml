# A Slurm job array. trainer.num_nodes and trainer.devices give each job's size.
_target_: archlab.launch.slurm.Slurm
partition: null  # null: the cluster's default
minutes: 240  # the time limit of one attempt
warning_seconds: 120  # this long before the limit, a job saves and requeues itself
requeues: 20  # the maximum number of requeues
cpus_per_task: 1  # cores, and threads, for each rank
parallel: 256  # concurrent jobs
setup: []  # shell lines to run first, such as "module load cuda"
options: {}  # any other sbatch option, as in +launcher.options.account=NAME
logs: runs/slurm
