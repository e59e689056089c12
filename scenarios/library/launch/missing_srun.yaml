version: 1
name: A batch script without srun
description: >
  The script runs once, so seven of eight ranks never exist.
  Reported in https://github.com/Lightning-AI/pytorch-lightning/issues/8707.
cluster: {nodes: "gpu-1-[3-4]", gpus_per_node: 4}
launcher: {kind: slurm, options: --nodes=2 --ntasks-per-node=4 --gpus=8, srun: false}
trainer: {devices: 4, num_nodes: 2, strategy: ddp}
expect:
  outcome: misconfigured
  message_contains: [expects 8 ranks, ranks 1-7 were never launched, Put srun before the command]
