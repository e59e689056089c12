#!/bin/bash
#SBATCH --nodes=2            # how many nodes
#SBATCH --ntasks-per-node=2  # one task for each GPU
#SBATCH --gres=gpu:2         # on each node

export MASTER_PORT=$(expr 10000 + $(echo -n $SLURM_JOBID | tail -c 4))
export WORLD_SIZE=$(($SLURM_NNODES * $SLURM_NTASKS_PER_NODE))
first=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)
export MASTER_ADDR=$first

conda activate training
srun python classify.py --epochs=2
