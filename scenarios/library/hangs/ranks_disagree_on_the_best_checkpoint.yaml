name: Ranks disagree on the best checkpoint
description: >
  The monitored value improves on rank 0 and worsens on rank 1. Rank 0 decides for both, so neither
  waits alone in the save.
  Reported in https://github.com/Lightning-AI/pytorch-lightning/issues/19045.
cluster: {gpus_per_node: 2}
trainer:
  strategy: ddp
  max_epochs: 2
  limit_train_batches: 2
  checkpoint: {monitor: score}
events:
  - {step: 0, do: log, key: score, value: 0.5, rank_zero_only: true}
  - {step: 2, ranks: [0], do: log, key: score, value: 0.4, rank_zero_only: true}
  - {step: 2, ranks: [1], do: log, key: score, value: 0.6, rank_zero_only: true}
expect:
  metrics: {score: 0.4}
  findings: [monitor_differs]
