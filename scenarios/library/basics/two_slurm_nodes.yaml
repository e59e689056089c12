name: Two Slurm nodes of four GPUs
description: The usual multi-node job, with a task for each GPU.
cluster: {nodes: "gpu-[01-02]", gpus_per_node: 4}
launcher: {kind: slurm, options: --nodes=2 --ntasks-per-node=4 --gres=gpu:4}
trainer: {strategy: ddp, max_epochs: 2}
data:
  train: {samples: 64}
  val: {samples: 10}
  test: {samples: 5}
expect:
  world_size: 8
  environment: slurm
  main_address: gpu-01
  ranks:
    0: {host: gpu-01, local_rank: 0, physical_gpu: 0, steps: 8}
    7: {host: gpu-02, node_rank: 1, local_rank: 3, physical_gpu: 3, steps: 8}
