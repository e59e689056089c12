name: One slow rank among 32
description: Rank 21 stalls for longer than the others are allowed to wait.
cluster: {nodes: 4, gpus_per_node: 8}
trainer:
  num_nodes: 4
  strategy: {name: ddp, timeout: 5m}
  max_steps: 4
data: {train: {samples: 256}}
events:
  - {step: 2, ranks: [21], do: stall, duration: 20m}
expect:
  outcome: deadlock
  message_contains: [timed out, "ranks 0-20, 22-31", rank 21, stalled]
