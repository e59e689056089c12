#!/bin/bash
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1   # one for each node
#SBATCH --gres=gpu:8          # all of them
#SBATCH --exclusive

set -x -e
echo "started at $(date)"
PROGRAM="python -u train.py"
STEP="--wait=60 --kill-on-bad-exit=1 --jobid $SLURM_JOB_ID"
srun $STEP bash -c "$PROGRAM" 2>&1 | tee -a "log-$SLURM_JOB_ID.txt"
