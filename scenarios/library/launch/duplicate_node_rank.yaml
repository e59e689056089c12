version: 1
name: Two nodes with the same NODE_RANK
description: Ranks 0 and 1 arrive twice, and ranks 2 and 3 never.
cluster: {gpus_per_node: 2, nodes: 2, env: {MASTER_ADDR: node0, NODE_RANK: "0"}}
launcher: {kind: manual, processes: [{node: 0}, {node: 1}]}
trainer: {devices: 2, num_nodes: 2, strategy: ddp}
expect:
  outcome: misconfigured
  message_contains: [missing, ranks 2-3, duplicate, its own NODE_RANK]
