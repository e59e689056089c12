version: 1
name: Another job holds MASTER_PORT
description: A port that the user chose is not silently replaced.
cluster: {gpus_per_node: 7, ports_in_use: [12910], env: {MASTER_PORT: "12910"}}
trainer: {devices: [2, 3], strategy: ddp}
expect:
  outcome: misconfigured
  message_contains: [Port 12910 on node0 is held by another job, MASTER_PORT]
