name: mpirun uses two nodes, and the program says one
description: The launch line and devices agree with each other, so num_nodes is what is wrong.
cluster: {nodes: 2, gpus_per_node: 8}
launcher: {kind: mpi, options: "-np 16 --map-by ppr:8:node"}
trainer: {strategy: ddp, devices: 8, num_nodes: 1, max_steps: 1}
expect:
  outcome: misconfigured
  message_contains: [num_nodes=1, on 2 nodes, Remove num_nodes]
