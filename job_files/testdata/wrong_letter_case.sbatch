#!/bin/bash
#SBATCh --nodes=2
#SBATCH --gpus=2

export WORLD_SIZE=1
head_node=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)
export MASTER_ADDR=$HEAD_NODE

srun python train.py --gpu_devices 0 1
