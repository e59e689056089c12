version: 1
name: Each task sees one GPU
description: >
  Device cgroups make every task's GPU cuda:0, and devices still counts the node's.
  Reported in https://github.com/Lightning-AI/pytorch-lightning/issues/16828.
cluster: {gpus_per_node: 8}
launcher: {kind: slurm, options: --ntasks=8 --gpus-per-task=1, constrain_devices: true}
trainer: {devices: 8, strategy: ddp, max_steps: 2}
expect:
  world_size: 8
  ranks:
    0: {device: "cuda:0", gpus_touched: [0]}
    1: {device: "cuda:0", gpus_touched: [1]}
    2: {device: "cuda:0", gpus_touched: [2]}
    3: {device: "cuda:0", gpus_touched: [3]}
    4: {device: "cuda:0", gpus_touched: [4]}
    5: {device: "cuda:0", gpus_touched: [5]}
    6: {device: "cuda:0", gpus_touched: [6]}
    7: {device: "cuda:0", gpus_touched: [7]}
