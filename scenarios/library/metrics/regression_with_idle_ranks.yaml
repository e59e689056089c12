name: Regression metrics with idle ranks
description: >
  Six ranks share four validation samples, so no rank alone has a correlation and two have no data.
  The predictions are 1, 2, 3, 4 for the targets 1, 3, 2, 10.
trainer: {accelerator: cpu, devices: 6, strategy: ddp, max_epochs: 1}
model:
  layers: [{linear: [1, 1]}]
  optimizer: {kind: sgd, lr: 0}
  weights: {"0.weight": [1], "0.bias": [0]}
  metrics: [mae, r2, pearson, spearman]
data:
  train: {samples: 12}
  val: {inputs: [[1], [2], [3], [4]], targets: [1, 3, 2, 10]}
expect:
  metrics: {val_mae: 2, val_r2: 0.24, val_pearson: 0.8221922, val_spearman: 0.8}
