version: 1
name: Every rank touches GPU 0
description: >
  A context on another rank's GPU holds memory there until the process ends.
  Reported in https://github.com/pytorch/pytorch/issues/98763.
cluster: {gpus_per_node: 4}
launcher: {kind: torchrun, options: --standalone --nproc-per-node=4}
trainer: {strategy: ddp, max_steps: 2}
events:
  - {step: 1, do: allocate, bytes: 1024, device: "cuda:0"}
expect:
  findings: [foreign_gpu]
  ranks:
    0: {gpus_touched: [0]}
    3: {gpus_touched: [0, 3]}
