name: Gloo sums one column of a matrix
description: It sums the first row instead, and says nothing.
trainer: {accelerator: cpu, devices: 2, strategy: ddp, max_steps: 2}
events:
  - {step: 1, do: reduce_strided}
expect:
  findings: [strided_collective]
