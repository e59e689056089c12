name: One stream reads what another writes
description: No event ties the two, so either may come first.
cluster: {gpus_per_node: 2}
trainer: {strategy: ddp, max_steps: 2}
events:
  - {step: 1, ranks: [1], do: race_streams}
expect:
  findings: [unordered_access]
