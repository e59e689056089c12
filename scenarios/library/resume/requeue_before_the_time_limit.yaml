name: A requeue before the time limit
description: >
  The warning comes during a slow step. The job saves once that step is done, requeues itself, and
  goes on from there.
  Reported in https://github.com/Lightning-AI/pytorch-lightning/issues/6626.
cluster: {gpus_per_node: 2}
launcher:
  kind: slurm
  options: --ntasks=2 --gres=gpu:2 --time=00:15:00 --signal=SIGUSR1@90
  restarts: 1
trainer: {strategy: ddp, max_steps: 4}
events:
  - {step: 1, do: stall, duration: 14m}
expect:
  resumes_exactly: true
  restarts: 1
  ranks:
    1: {steps: 4}
