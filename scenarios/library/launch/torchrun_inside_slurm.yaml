version: 1
name: torchrun inside a Slurm job
description: >
  Both workers inherit SLURM_PROCID=0. The innermost launcher gives the ranks.
  Reported in https://github.com/Lightning-AI/pytorch-lightning/issues/18466.
cluster: {gpus_per_node: 2}
launcher:
  kind: slurm
  options: --job-name=train --ntasks=1 --gres=gpu:2
  torchrun: --nproc-per-node=2 --master-port=44927
trainer: {strategy: ddp, max_steps: 2}
expect:
  environment: torchrun
  world_size: 2
  main_port: 44927
  ranks:
    1: {local_rank: 1, physical_gpu: 1}
