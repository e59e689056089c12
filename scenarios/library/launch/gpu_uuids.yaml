version: 1
name: GPUs named by UUID
description: >
  CUDA_VISIBLE_DEVICES may hold whole UUIDs and unique prefixes.
  Reported in https://github.com/pytorch/pytorch/issues/90543.
cluster:
  gpus_per_node: 4
  env: {CUDA_VISIBLE_DEVICES: "GPU-aaaaaaab,GPU-aaaaaaaa-0000-0000-0000-000000000001"}
trainer: {accelerator: gpu, strategy: ddp, max_steps: 2}
expect:
  world_size: 2
  ranks: {0: {physical_gpu: 1}, 1: {physical_gpu: 0}}
