name: A backward pass's collective meets the next forward pass's
description: The loss of rank 0 does not depend on the summed features, so it skips their backward pass.
cluster: {gpus_per_node: 2}
trainer: {strategy: ddp, max_steps: 2}
events:
  - {step: 1, do: skip_backward_collective}
expect:
  outcome: deadlock
  findings: [passes_differ]
