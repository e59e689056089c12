#!/bin/bash
#SBATCH --nodes=4
#SBATCH --ntasks=4
#SBATCH --gpus-per-task=1

hosts=( $( scontrol show hostnames $SLURM_JOB_NODELIST ) )
first=${hosts[0]}
address=$(srun --nodes=1 --ntasks=1 -w "$first" hostname --ip-address)
echo Meeting at $address

srun torchrun \
--nnodes 4 \
--nproc_per_node 1 \
--rdzv_id $RANDOM \
--rdzv_backend c10d \
--rdzv_endpoint $address:29500 \
train.py 50 10
