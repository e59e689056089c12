name: The regressor resumes after a rank is killed
cluster: {gpus_per_node: 2}
launcher: {kind: slurm, options: --ntasks-per-node=2 --gpus-per-node=2, restarts: 1}
trainer: {strategy: ddp, max_steps: 6, checkpoint: {every_n_train_steps: 2}}
model: {registered: regressor}
data: {train: {samples: 32}}
events:
  - {step: 3, ranks: [1], do: kill}
expect:
  restarts: 1
  metrics: {features: 5}
  ranks:
    1: {steps: 6}
