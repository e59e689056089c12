name: A NaN on one rank
description: The next reduction gives it to every rank, but the finding names where it arose.
cluster: {gpus_per_node: 4}
trainer: {strategy: ddp, max_steps: 4}
events:
  - {step: 2, ranks: [3], do: nan_loss}
expect:
  findings: [non_finite]
  metrics: {train_loss: nan}
