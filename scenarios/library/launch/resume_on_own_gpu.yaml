version: 1
name: Resuming touches no other GPU
description: >
  Rank 0 saves from GPU 0, and each rank loads to its own.
  Reported in https://github.com/pytorch/pytorch/issues/23138.
cluster: {gpus_per_node: 4}
launcher: {kind: torchrun, options: --nproc-per-node=4, restarts: 1}
trainer: {strategy: ddp, max_steps: 4, checkpoint: {every_n_train_steps: 2}}
events:
  - {step: 3, ranks: [2], do: kill}
expect:
  restarts: 1
  ranks:
    0: {gpus_touched: [0], steps: 4}
    1: {gpus_touched: [1], steps: 4}
    2: {gpus_touched: [2], steps: 4}
    3: {gpus_touched: [3], steps: 4}
