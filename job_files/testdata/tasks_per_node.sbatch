#!/bin/bash
#SBATCH --partition=gpu
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=4
#SBATCH --gres=gpu:v100:4
#SBATCH --time=15

module purge
module load pytorch
srun python3 train.py --gpus=4 --nodes=2
