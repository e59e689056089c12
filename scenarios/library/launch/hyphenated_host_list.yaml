version: 1
name: Hyphens in a host list
description: >
  The main address is the whole first name of the list.
  Reported in https://github.com/Lightning-AI/pytorch-lightning/issues/1943.
cluster: {nodes: "gpu-rack-a[810-811]", gpus_per_node: 1}
launcher: {kind: slurm, options: --nodes=2 --gres=gpu:1}
trainer: {strategy: ddp, max_steps: 2}
expect: {world_size: 2, main_address: gpu-rack-a810}
