name: Padding must not skew validation
description: >
  A distributed sampler repeats sample 0 to give two ranks three samples each. Only that sample is
  classified correctly, so counting the repeat gives 2/6 where the truth is 1/5.
  Reported in https://github.com/pytorch/pytorch/issues/25162.
cluster: {gpus_per_node: 2}
trainer: {accelerator: gpu, devices: 2, strategy: ddp, max_epochs: 1}
model:
  layers: [{linear: [1, 2]}]
  loss: cross_entropy
  optimizer: {kind: sgd, lr: 0}
  weights: {"0.weight": [0, 0], "0.bias": [1, 0]}  # Always predicts class 0.
  metrics: [accuracy]
data:
  train: {samples: 4}
  val: {inputs: [[0], [1], [2], [3], [4]], targets: [0, 1, 1, 1, 1]}
  test: {inputs: [[0], [1], [2], [3], [4]], targets: [0, 1, 1, 1, 1]}
expect:
  metrics: {val_accuracy: 0.2, test_accuracy: 0.2}
