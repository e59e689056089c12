version: 1
name: Node ranks under mpirun
description: >
  OMPI_COMM_WORLD_NODE_RANK is not the node's index.
  Reported in https://github.com/Lightning-AI/pytorch-lightning/issues/19062.
cluster: {nodes: 2, gpus_per_node: 2}
launcher: {kind: mpi, options: -n 4}
trainer: {strategy: ddp, max_steps: 2}
expect:
  environment: mpi
  ranks: {0: {node_rank: 0}, 1: {node_rank: 0}, 2: {node_rank: 1}, 3: {node_rank: 1}}
