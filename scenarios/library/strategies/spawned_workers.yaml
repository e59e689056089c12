name: Spawned workers
description: The program fits and then tests, each time in new workers, and never touches a GPU itself.
cluster: {gpus_per_node: 2}
trainer: {strategy: ddp_spawn, precision: 64}
model:
  optimizer: {kind: adam, lr: 0.01, zero_redundancy: true}
data:
  train: {samples: 16}
  test: {samples: 5}
expect:
  strategy: ddp_spawn
  ranks:
    0: {steps: 4, gpus_touched: [0]}
    1: {steps: 4, gpus_touched: [1]}
