name: Wrong balance sum
description: The pipeline's balance names more layers than the model has.
cluster: {gpus_per_node: 2}
trainer:
  strategy: {name: pipeline, balance: [2, 2]}
model:
  layers: [{linear: [32, 32]}, relu, {linear: [32, 2]}]
expect:
  outcome: misconfigured
  message_contains: [sums to 4, 3 layers]
