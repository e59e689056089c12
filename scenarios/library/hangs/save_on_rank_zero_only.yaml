name: Saving under a rank-zero guard
description: >
  A save needs every rank. Rank 0's meets the gradients of rank 1.
  Reported in https://github.com/deepspeedai/DeepSpeed/issues/2993.
cluster: {gpus_per_node: 2}
trainer: {strategy: deepspeed, max_steps: 4}
events:
  - {step: 2, ranks: [0], do: save_checkpoint}
expect:
  outcome: collective_mismatch
  message_contains: [save_checkpoint, gradients, Call each one on every rank]
