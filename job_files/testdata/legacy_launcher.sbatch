#!/bin/bash
#SBATCH -J segment
#SBATCH -p gpu
#SBATCH --gres=gpu:2
#SBATCH -t 2-12

python -m torch.distributed.launch --nproc_per_node=2 --master_port=59510 train.py
