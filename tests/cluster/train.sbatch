#!/bin/bash
# One run on two nodes, without submitit:  sbatch train.sbatch data=multi30k out=runs/first
# For GPUs, add --gpus-per-node=N and --ntasks-per-node=N. The same line again resumes the run.
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --cpus-per-task=1
#SBATCH --time=04:00:00
#SBATCH --signal=USR1@120
#SBATCH --requeue
#SBATCH --open-mode=append

export OMP_NUM_THREADS=$SLURM_CPUS_PER_TASK
srun --cpus-per-task="$SLURM_CPUS_PER_TASK" --wait=50 python -m archlab.train trainer=ddp "$@"
status=$?
if [[ $status == 138 ]]; then  # saved on USR1, the warning before the time limit
    scontrol requeue "$SLURM_JOB_ID"
fi
exit $status
