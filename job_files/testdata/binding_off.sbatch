#!/bin/bash
#SBATCH -N 4
#SBATCH -C gpu -q regular
#SBATCH --ntasks-per-node=4
#SBATCH --gpus-per-task=1
#SBATCH --gpu-bind=none
#SBATCH --signal=SIGUSR1@90  # time to save

export SLURM_NTASKS_PER_NODE=4
source "$HOME/env/bin/activate"
srun python -u run.py "$@"
