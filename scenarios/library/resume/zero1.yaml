name: Pre-emption under ZeRO 1
description: Dropout, shuffling, Adam and a scheduler all have state that a resumed job needs.
cluster: {gpus_per_node: 3}
launcher: {restarts: 1}
trainer: {strategy: {name: zero, stage: 1}, max_steps: 8, accumulate_grad_batches: 2}
model:
  layers: [{linear: [8, 8]}, tanh, {batch_norm: 8}, {dropout: 0.2}, {linear: [8, 2]}]
  optimizer: {kind: adam, lr: 0.01}
  scheduler: {kind: exponential, gamma: 0.5}
data: {batch_size: 4, shuffle: true, train: {samples: 60}, val: {samples: 5}}
events:
  - {step: 3, do: signal, name: SIGTERM}
expect:
  resumes_exactly: true
  restarts: 1
  ranks:
    0: {steps: 8}
