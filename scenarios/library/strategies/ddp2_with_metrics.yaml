name: One process for each node's GPUs
description: ddp2 splits each batch over a node's GPUs, and averages gradients between nodes.
cluster: {nodes: 2, gpus_per_node: 2}
trainer: {num_nodes: 2, strategy: ddp2, precision: 64}
model: {loss: cross_entropy, metrics: [accuracy]}
data:
  batch_size: 5
  train: {samples: 40}
  val: {samples: 13}
expect:
  world_size: 2
  ranks:
    1: {host: node1, gpus_touched: [0, 1], steps: 4}
