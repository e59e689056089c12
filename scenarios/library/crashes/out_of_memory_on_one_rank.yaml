name: Out of memory on one rank
description: Rank 0 is left waiting, but the verdict is the cause and not the hang.
cluster: {gpus_per_node: 2, gpu_memory: 16GiB}
trainer: {strategy: ddp, max_steps: 4}
events:
  - {step: 1, ranks: [1], do: allocate, bytes: 10GiB}
  - {step: 2, ranks: [1], do: allocate, bytes: 10GiB}
expect:
  outcome: out_of_memory
  message_contains: [rank 1, step 2]
