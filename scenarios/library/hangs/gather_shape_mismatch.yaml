name: Gathering tensors of different shape
description: >
  Text is padded per batch, so each rank's predictions have another width.
  Reported in https://github.com/huggingface/accelerate/issues/167.
cluster: {gpus_per_node: 2}
trainer: {strategy: ddp, max_steps: 2}
events:
  - {step: 1, ranks: [0], do: all_gather, shape: [8, 37]}
  - {step: 1, ranks: [1], do: all_gather, shape: [8, 52]}
expect:
  outcome: collective_mismatch
  message_contains: [all_gather, shape, "37]", "52]"]
