name: Resuming with a seed for each rank
description: Each rank draws dropout masks of its own, and goes on with them after a restart.
cluster: {gpus_per_node: 3}
launcher: {restarts: 1}
trainer: {strategy: ddp, max_steps: 8, seed_each_rank: true}
model:
  layers: [{linear: [8, 8]}, tanh, {dropout: 0.2}, {linear: [8, 2]}]
  optimizer: {kind: adam, lr: 0.01}
  scheduler: {kind: exponential, gamma: 0.5}
data: {batch_size: 4, shuffle: true, train: {samples: 36}, val: {samples: 5}}
events:
  - {step: 3, do: signal, name: SIGTERM}
expect:
  resumes_exactly: true
  restarts: 1
  ranks:
    0: {steps: 8}
