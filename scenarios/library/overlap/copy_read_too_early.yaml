name: A non-blocking copy to the host is read at once
description: The host sees whatever the pinned memory held before.
cluster: {gpus_per_node: 2}
trainer: {strategy: ddp, max_steps: 2}
events:
  - {step: 1, ranks: [1], do: read_copy_early}
expect:
  findings: [unordered_access]
