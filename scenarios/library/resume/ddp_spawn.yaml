name: Pre-emption under ddp_spawn
description: Dropout, shuffling, Adam and a scheduler all have state that a resumed job needs.
cluster: {gpus_per_node: 2}
launcher: {restarts: 1}
trainer: {strategy: ddp_spawn, max_steps: 8}
model:
  layers: [{linear: [8, 8]}, {batch_norm: 8}, {dropout: 0.2}, {linear: [8, 2]}]
  optimizer: {kind: adam, lr: 0.01}
  scheduler: {kind: exponential, gamma: 0.5}
data: {batch_size: 4, shuffle: true, train: {samples: 24}, val: {samples: 5}}
events:
  - {step: 3, do: signal, name: SIGTERM}
expect:
  resumes_exactly: true
  restarts: 1
  ranks:
    0: {steps: 8}
