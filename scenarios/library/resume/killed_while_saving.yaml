name: Killed while writing a checkpoint
description: >
  The third save dies halfway. It wrote under a temporary name, so the job resumes from the second.
  Reported in https://github.com/Lightning-AI/pytorch-lightning/issues/688.
cluster: {gpus_per_node: 2}
launcher: {restarts: 1}
trainer:
  strategy: ddp
  max_epochs: 4
  checkpoint: {save_last: true}
data: {train: {samples: 8}}
events:
  - {step: 4, ranks: [0], do: kill_during_checkpoint}
expect:
  resumes_exactly: true
  restarts: 1
  ranks:
    1: {steps: 8}
