#!/bin/bash
# Pre-training on four nodes.

# --- Resources ---
#SBATCH --job-name=pretrain

#SBATCH --ntasks=4

#SBATCH --nodes=4

#SBATCH --gpus-per-task=8

first=`scontrol show hostname "$SLURM_NODELIST" | head -1`
export NCCL_DEBUG=WARN NCCL_SOCKET_IFNAME="eth0,en"
export LD_LIBRARY_PATH=/opt/lib:$LD_LIBRARY_PATH
CONFIG=${CONFIG:-"configs/large.toml"}

dcgmi profile --pause
srun torchrun --nnodes 4 --nproc_per_node 8 --rdzv_id 101 --rdzv_backend c10d \
  --rdzv_endpoint "$first:29500" -m pretrain.train --config ${CONFIG} "$@"
dcgmi profile --resume
