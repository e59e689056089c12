name: A node loses its network
description: Its ranks still run, but no longer reach the others.
cluster: {nodes: 2, gpus_per_node: 2}
trainer: {num_nodes: 2, strategy: ddp, max_steps: 4}
events:
  - {step: 2, ranks: [2, 3], do: partition}
expect:
  outcome: deadlock
  message_contains: [ranks 2-3, cut off]
