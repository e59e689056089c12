name: One rank returns a constant loss
description: >
  A loss without a link to the model gives no gradient, so its rank would never join the reduction.
  Reported in https://github.com/Lightning-AI/pytorch-lightning/issues/12190.
cluster: {gpus_per_node: 2}
trainer: {strategy: ddp, max_steps: 5}
events:
  - {step: 3, ranks: [1], do: detach_loss}
expect:
  outcome: crashed
  message_contains: ["rank 1, step 3", depends on no parameter, gradients]
