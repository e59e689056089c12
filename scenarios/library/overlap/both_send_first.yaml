name: Two ranks send, and then receive
description: Under NCCL each receive is queued behind a send that waits for it.
cluster: {gpus_per_node: 2}
trainer: {strategy: ddp, max_steps: 2}
events:
  - {step: 1, do: swap}
expect:
  outcome: deadlock
  message_contains: [send, startCoalescing]
