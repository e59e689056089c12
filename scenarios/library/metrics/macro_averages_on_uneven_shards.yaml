name: Macro averages on uneven shards
description: >
  Three ranks share five validation samples, and one rank never sees class 1 as a target. The
  predictions are 1, 1, 1, 0, 1 for the targets 1, 1, 0, 0, 0.
trainer: {accelerator: cpu, devices: 3, strategy: ddp, max_epochs: 1}
model:
  layers: [{linear: [1, 2]}]
  loss: cross_entropy
  optimizer: {kind: sgd, lr: 0}
  weights: {"0.weight": [0, 1], "0.bias": [0, 0]}
  metrics: [accuracy, precision, recall, f1]
data:
  train: {samples: 6}
  val: {inputs: [[1], [1], [1], [-1], [1]], targets: [1, 1, 0, 0, 0]}
expect:
  metrics: {val_accuracy: 0.6, val_precision: 0.75, val_recall: 0.6666667, val_f1: 0.5833333}
