name: The requeue signal never arrives
description: >
  Slurm sends --signal to job steps, and without srun there is none. The first that the program
  hears is SIGTERM at the limit, in a step that outlasts the 30 seconds left.
  Reported in https://github.com/Lightning-AI/pytorch-lightning/issues/6626.
cluster: {gpus_per_node: 1}
launcher:
  kind: slurm
  options: --ntasks=1 --gres=gpu:1 --time=00:15:00 --signal=SIGUSR1@90
  srun: false
trainer: {max_steps: 4}
events:
  - {step: 1, do: stall, duration: 14m}
  - {step: 2, do: stall, duration: 14m}
expect:
  outcome: crashed
  message_contains: [SIGKILL, time limit]
  findings: [signal_unreachable]
  virtual_seconds: 930
