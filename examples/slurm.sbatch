#!/usr/bin/env bash
# Trains on several nodes, and queues itself again when its time runs out:
#
#     sbatch --nodes=4 examples/slurm.sbatch --config job.yaml run.dir=/shared/runs/mine
#
# One process drives all the GPUs of its node. Five minutes before the end, each gets SIGTERM and saves.
#SBATCH --job-name=jaxrl
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --time=24:00:00
#SBATCH --signal=TERM@300
#SBATCH --requeue
#SBATCH --open-mode=append
set -u

srun --kill-on-bad-exit=0 --wait=120 jaxrl train "$@"
status=$?
if [ "$status" -eq 143 ]; then
    scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
