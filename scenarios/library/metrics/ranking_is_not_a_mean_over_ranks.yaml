name: A ranking metric is not a mean over ranks
description: >
  Each rank's own two samples are in the right order, so each alone has an average precision of 1.
  All four together are not, and give 5/6.
  Reported in https://github.com/Lightning-AI/pytorch-lightning/issues/3023.
cluster: {gpus_per_node: 2}
trainer: {accelerator: gpu, devices: 2, strategy: ddp, max_epochs: 1}
model:
  layers: [{linear: [1, 2]}]
  loss: cross_entropy
  optimizer: {kind: sgd, lr: 0}
  weights: {"0.weight": [0, 1], "0.bias": [0, 0]}  # The input is the score of class 1.
  metrics: [average_precision, auroc]
data:
  train: {samples: 4}
  val: {inputs: [[0.9], [0.4], [0.8], [0.3]], targets: [1, 1, 0, 0]}
expect:
  metrics: {val_average_precision: 0.8333333, val_auroc: 0.75}
