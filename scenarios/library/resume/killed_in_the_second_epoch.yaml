name: Resuming in the middle of a later epoch
description: >
  The checkpoint holds the epoch and the place in it, so the shuffled batches go on where they
  stopped.
  Reported in https://github.com/huggingface/accelerate/issues/2016.
job_seed: 1
launcher: {restarts: 1}
trainer:
  max_epochs: 2
  checkpoint: {every_n_train_steps: 1}
data: {shuffle: true, train: {samples: 10}}
events:
  - {step: 7, do: kill}
expect:
  resumes_exactly: true
  restarts: 1
  ranks:
    0: {steps: 10}
