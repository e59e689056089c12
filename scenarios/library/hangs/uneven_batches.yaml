name: Shards of different length
description: >
  Rank 1 leaves the training loop while rank 0 still has gradients to reduce.
  Reported in https://github.com/Lightning-AI/pytorch-lightning/issues/20404.
cluster: {gpus_per_node: 2}
trainer: {strategy: ddp}
data:
  train: {batches_per_rank: [5, 3]}
expect:
  outcome: deadlock
  message_contains: [gradients, its data ran out after 3 batches, join_uneven_inputs]
