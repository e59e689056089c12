name: Shards of different length, joined
description: With join_uneven_inputs the short rank keeps stepping, and contributes zeros.
cluster: {gpus_per_node: 2}
trainer:
  strategy: {name: ddp, join_uneven_inputs: true}
data:
  train: {batches_per_rank: [5, 3]}
  val: {batches_per_rank: [1, 2]}
expect:
  ranks:
    0: {steps: 5}
    1: {steps: 5}
