name: A collective is never waited for
description: One rank may exit while another still needs its part.
cluster: {gpus_per_node: 2}
trainer: {strategy: ddp, max_steps: 2}
events:
  - {step: 1, do: forget_wait}
expect:
  findings: [pending_at_exit]
