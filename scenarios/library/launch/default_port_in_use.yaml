version: 1
name: Another job holds the usual ports
description: >
  A job that launches itself picks a free port.
  Reported in https://github.com/Lightning-AI/pytorch-lightning/issues/697.
cluster: {gpus_per_node: 7, ports_in_use: [12910, 29500]}
trainer: {devices: [2, 3], strategy: ddp, max_steps: 2}
expect: {outcome: completed, world_size: 2}
