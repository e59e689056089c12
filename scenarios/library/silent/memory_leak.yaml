name: GPU memory that grows every step
cluster: {gpus_per_node: 2}
trainer: {strategy: ddp, max_steps: 6}
events:
  - {step: 1, ranks: [1], do: allocate, bytes: 1MiB}
  - {step: 2, ranks: [1], do: allocate, bytes: 1MiB}
  - {step: 3, ranks: [1], do: allocate, bytes: 1MiB}
  - {step: 4, ranks: [1], do: allocate, bytes: 1MiB}
  - {step: 5, ranks: [1], do: allocate, bytes: 1MiB}
expect:
  findings: [memory_growth, memory_left]
  ranks:
    0: {gpu_bytes_at_exit: 0}
    1: {gpu_bytes_at_exit: 5MiB}
