# A file of format version 1, which every later release must run to the same result. Never edit it.
version: 1
name: Format 1
description: One step of SGD on two ranks, small enough to work out by hand.
seed: 3
job_seed: 4
cluster: {nodes: "gpu-[1-2]", gpus_per_node: [1, 1], gpu_memory: 1GiB, env: {A: b}, ports_in_use: [29500], interactive: false}
launcher: {kind: slurm, options: --nodes=2 --ntasks-per-node=1 --gres=gpu:1, srun: true, job_id: 7, restarts: 1}
trainer:
  accelerator: gpu
  strategy: {name: ddp, backend: nccl, timeout: 30s, bucket_cap_mb: 1}
  precision: 64
  max_steps: 1
  checkpoint: {every_n_train_steps: 1}
model:
  layers: [{linear: [1, 1]}]
  loss: mse
  optimizer: {kind: sgd, lr: 0.125}
  scheduler: {kind: step, step_size: 1, gamma: 0.5}
  weights: {"0.weight": [1], "0.bias": [0]}
data:
  batch_size: 1
  shuffle: false
  train: {inputs: [[1], [2]], targets: [0, 0]}
  test: {inputs: [[1]], targets: [[0]]}
events:
  - {step: 0, ranks: [1], do: kill}
# The losses are 1 and 4, and the mean gradients (2 + 8) / 2 and (2 + 4) / 2.
expect:
  outcome: completed
  restarts: 1
  main_address: gpu-1
  metrics: {train_loss: 2.5, test_loss: 0}
  weights: {"0.weight": [0.375], "0.bias": [-0.375]}
  ranks:
    1: {host: gpu-2, device: "cuda:0", steps: 1}
