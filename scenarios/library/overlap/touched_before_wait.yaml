name: A sum is divided before it has been waited for
description: The division races with the all_reduce, and on a GPU it usually comes first.
cluster: {gpus_per_node: 2}
trainer: {strategy: ddp, max_steps: 2}
events:
  - {step: 1, do: touch_before_wait}
expect:
  findings: [unordered_access]
