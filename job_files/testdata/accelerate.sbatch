#!/bin/bash
#SBATCH --nodes=4
#SBATCH --ntasks-per-node=1
#SBATCH --gres=gpu:4

export PER_NODE=4
first=$(scontrol show hostnames $SLURM_JOB_NODELIST | head -n 1)
export START="accelerate launch \
    --num_processes $((SLURM_NNODES * PER_NODE)) \
    --num_machines $SLURM_NNODES \
    --rdzv_backend c10d \
    --main_process_ip $first \
    --main_process_port 29500 \
    "
export COMMAND="$START ${PROJECT}/train.py --mixed_precision fp16"
srun $COMMAND
