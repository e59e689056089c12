name: Saving a sharded optimizer
description: >
  Each rank holds a part of the optimizer's state, and a checkpoint gathers all of it. After a kill,
  the job resumes under ZeRO 3 on other GPUs.
  Reported in https://github.com/Lightning-AI/pytorch-lightning/issues/10745.
cluster: {gpus_per_node: 4}
launcher:
  restarts: 1
  after_restart:
    trainer: {devices: 4, strategy: {name: zero, stage: 3}}
trainer:
  devices: 2
  strategy: ddp_sharded
  max_steps: 6
  checkpoint: {every_n_train_steps: 2}
model:
  layers: [{linear: [32, 8]}, tanh, {linear: [8, 2]}]
  optimizer: {kind: adam, lr: 0.01}
events:
  - {step: 3, ranks: [1], do: kill}
expect:
  restarts: 1
  world_size: 4
  findings: [global_batch_changed]
  ranks:
    3: {steps: 6}
