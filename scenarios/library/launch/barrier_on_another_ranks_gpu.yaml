version: 1
name: A barrier on another rank's GPU
description: >
  With GPU ids [1, 3], a barrier that takes rank 1 to use GPU 1 runs on rank 0's GPU.
  Reported in https://github.com/Lightning-AI/pytorch-lightning/issues/8139.
cluster: {gpus_per_node: 4, env: {CUDA_VISIBLE_DEVICES: "0,1,2,3"}}
trainer: {devices: [1, 3], strategy: ddp}
events:
  - {step: 1, do: barrier, device: "cuda:1"}
expect:
  outcome: crashed
  message_contains: [rank 1 ran barrier on GPU 1 of node0 but owns GPU 3]
  findings: [foreign_gpu]
