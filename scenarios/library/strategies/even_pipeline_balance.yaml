name: Five layers on four pipeline stages
description: >
  Minimizing only the heaviest stage gives 2, 2, 1 and 0 layers. Here every stage gets at least one.
  Reported in https://github.com/deepspeedai/DeepSpeed/issues/5078.
cluster: {gpus_per_node: 4}
trainer:
  strategy: {name: pipeline, microbatches: 2}
  max_steps: 3
model:
  layers: [{linear: [8, 8]}, {linear: [8, 8]}, {linear: [8, 8]}, {linear: [8, 8]}, {linear: [8, 2]}]
data: {batch_size: 4}
expect:
  world_size: 4
  ranks:
    3: {steps: 3, gpus_touched: [3]}
