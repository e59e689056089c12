version: 1
name: "--ntasks overrides --ntasks-per-node"
description: >
  Slurm accepts both options and starts one task, which leaves a GPU unused.
  Reported in https://github.com/Lightning-AI/pytorch-lightning/issues/20391.
cluster: {gpus_per_node: 2}
launcher: {kind: slurm, options: --ntasks=1 --ntasks-per-node=2 --gres=gpu:2}
expect:
  outcome: misconfigured
  message_contains:
    - 1 task was started, but 1 node x 2 devices needs 2
    - --ntasks=1 overrides --ntasks-per-node=2
