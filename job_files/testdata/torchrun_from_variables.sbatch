#!/bin/bash
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gres=gpu:8
#SBATCH --exclusive

WORKERS=8
HEAD=$(scontrol show hostnames $SLURM_JOB_NODELIST | head -n 1)
PORT=6000
export START="python -u -m torch.distributed.run \
    --nproc_per_node $WORKERS \
    --nnodes $SLURM_NNODES \
    --node_rank \$SLURM_PROCID \
    --rdzv_endpoint $HEAD:$PORT \
    --rdzv_backend c10d \
    --max_restarts 0 \
    --role \$(hostname -s | tr -dc '0-9'): \
    --tee 3 \
    "
srun --wait=60 --kill-on-bad-exit=1 bash -c "$START train.py" 2>&1 | tee -a train.log
