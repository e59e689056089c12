name: A signal reaches the ranks one step apart
description: >
  The handler only sets a flag. The ranks agree on a step, and save there.
  Reported in https://github.com/Lightning-AI/pytorch-lightning/issues/21406.
cluster: {gpus_per_node: 2}
launcher: {kind: slurm, options: --ntasks=2 --gres=gpu:2, restarts: 2}
trainer: {strategy: ddp, max_steps: 6, accumulate_grad_batches: 2}
events:
  - {step: 2, ranks: [1], do: signal, name: SIGUSR1}
  - {step: 3, ranks: [0], do: signal, name: SIGUSR1}
expect:
  resumes_exactly: true
  restarts: 2
  ranks:
    0: {steps: 6}
