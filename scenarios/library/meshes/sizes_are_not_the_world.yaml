name: A mesh that leaves GPUs out
cluster: {gpus_per_node: 3}
trainer: {strategy: {name: mesh, shard: 2}}
model: {transformer: {layers: 2}}
expect: {outcome: misconfigured, message_contains: [is 2, 3 devices]}
