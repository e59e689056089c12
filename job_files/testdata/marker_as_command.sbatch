#!/bin/bash
#SBATCH --nodes=1
#SBATCH --ntasks-per-node=4
#SBATCH --gpus-per-node=4
!#SBATCH --signal=SIGUSR1@90
#SBATCH --time=01:00:00

cd ~/project || exit 1
srun python train.py
