name: A collective on rank 0 only
description: >
  An all-reduce under a rank guard pairs up with whatever the other ranks do next, here their
  gradients.
cluster: {gpus_per_node: 4}
trainer: {strategy: ddp, max_steps: 4}
events:
  - {step: 2, ranks: [0], do: all_reduce}
expect:
  outcome: collective_mismatch
  message_contains: [rank 0, "collective_on_rank_zero_only.yaml:8", ranks 1-3, gradients]
