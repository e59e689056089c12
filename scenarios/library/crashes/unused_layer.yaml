name: An unused layer
description: >
  A layer without a gradient keeps its bucket from ever being reduced. The error comes before the
  optimizer step. Reported in https://github.com/pytorch/pytorch/issues/112152.
cluster: {gpus_per_node: 2}
trainer: {strategy: ddp, max_steps: 1}
model:
  layers: [{frozen_linear: [10, 10]}, {linear: [10, 5]}]
expect:
  outcome: crashed
  message_contains: [0.weight, 0.bias, find_unused_parameters]
  ranks:
    0: {steps: 0}
