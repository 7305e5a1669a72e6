#!/usr/bin/env bash
# Trains with a process for each GPU, over as many time limits as it takes. The arguments go to
# millrace-train, which is taken from PATH:
#
#   sbatch examples/slurm/train.sh --config experiments/recipes/resnet20.yaml --data DIR
#
#SBATCH --job-name=millrace
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=4
# Not --gpus-per-task, which hides a node's other GPUs from each task, and so from NCCL.
#SBATCH --gpus-per-node=4
#SBATCH --cpus-per-task=4
#SBATCH --time=04:00:00
#SBATCH --signal=USR1@300
#SBATCH --requeue
#SBATCH --open-mode=append
set -euo pipefail

# Some versions of srun do not inherit --cpus-per-task. The ranks end each other, whereas srun,
# once the first has gone, could kill rank 0 while it still writes.
status=0
srun --cpus-per-task="$SLURM_CPUS_PER_TASK" --kill-on-bad-exit=0 --wait=0 \
  millrace-train --out "runs/$SLURM_JOB_ID" --resume "$@" || status=$?

# Slurm requeues a job after a node's failure or preemption, but not at its time limit.
if ((status == 128 + $(kill -l USR1))); then
  exec scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
