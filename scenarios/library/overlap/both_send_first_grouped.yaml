name: Two ranks send and receive in one batch
description: The cure for both_send_first.yaml.
cluster: {gpus_per_node: 2}
trainer: {strategy: ddp, max_steps: 2}
events:
  - {step: 1, do: swap, grouped: true}
expect:
  outcome: completed
