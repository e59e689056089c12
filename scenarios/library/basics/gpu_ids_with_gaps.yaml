name: GPU ids with gaps
description: >
  A barrier without a device runs on GPU number <rank>, which with ids [1, 3] belongs to another
  rank or to nobody. Each barrier must run on its rank's own GPU.
  Reported in https://github.com/Lightning-AI/pytorch-lightning/issues/8139.
cluster: {gpus_per_node: 4}
trainer: {accelerator: gpu, devices: [1, 3], strategy: ddp, max_steps: 4}
expect:
  backend: nccl
  ranks:
    0: {device: "cuda:1", barrier_devices: [1], gpus_touched: [1], steps: 4, gpu_bytes_at_exit: 0}
    1: {device: "cuda:3", barrier_devices: [3], gpus_touched: [3], steps: 4, gpu_bytes_at_exit: 0}
