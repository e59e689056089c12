name: More tensor ranks than key and value heads
cluster: {gpus_per_node: 4}
trainer: {strategy: {name: mesh, tensor: 4}}
model: {transformer: {heads: 8, kv_heads: 2}}
expect: {outcome: misconfigured, message_contains: [2 heads, 4 tensor ranks]}
