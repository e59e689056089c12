name: A tensor is freed while a side stream reads it
description: Without record_stream, the allocator hands its memory to the next tensor.
cluster: {gpus_per_node: 2}
trainer: {strategy: ddp, max_steps: 2}
events:
  - {step: 1, ranks: [1], do: free_while_in_use}
expect:
  findings: [unordered_access]
