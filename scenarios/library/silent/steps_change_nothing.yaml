name: Optimizer steps that change nothing
description: The learning rate is 0, so the job runs to its end and learns nothing.
cluster: {gpus_per_node: 2}
trainer: {strategy: ddp, max_steps: 4}
model:
  optimizer: {lr: 0}
expect:
  findings: [parameters_unchanged]
