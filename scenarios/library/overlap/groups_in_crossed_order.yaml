name: Two ranks start on two groups in opposite orders
description: NCCL may deadlock on this, though nothing waits until both calls are made.
cluster: {gpus_per_node: 2}
trainer: {strategy: ddp, max_steps: 2}
events:
  - {step: 1, do: cross_groups}
expect:
  outcome: deadlock
  message_contains: [all_reduce, order]
