name: Replicas that drift apart
description: >
  One rank's weights change outside the optimizer, and nothing fails. The same verdict meets a
  backward pass that bypasses DDP, as in https://github.com/k2-fsa/icefall/issues/226.
cluster: {gpus_per_node: 4}
trainer: {strategy: ddp, max_steps: 4}
events:
  - {step: 1, ranks: [2], do: perturb_weights}
expect:
  outcome: diverged
  message_contains: [0.weight, optimizer step 2, rank 2]
