version: 1
name: torchrun in pods of unequal size
description: Each pod fans out to its own GPUs, and ranks follow the pods' order.
cluster: {nodes: 3, gpus_per_node: [1, 2, 2]}
launcher: {kind: kubeflow, workers: 2, torchrun: --nproc-per-node=gpu}
trainer: {strategy: ddp, max_steps: 2}
expect:
  world_size: 5
  ranks:
    1: {node_rank: 1, local_rank: 0}
    4: {node_rank: 2, local_rank: 1, physical_gpu: 1}
