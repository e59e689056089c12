name: One seed gives every rank the same dropout mask
description: As in https://github.com/huggingface/transformers/issues/31412. seed_each_rank cures it.
cluster: {gpus_per_node: 4}
trainer: {strategy: ddp, max_steps: 2}
model:
  layers: [{linear: [8, 8]}, {dropout: 0.5}, {linear: [8, 2]}]
expect:
  findings: [same_random_numbers]
