name: A synced value that only rank 0 logs
description: >
  If reading a value started its reduction, rank 0 would wait alone. Here all ranks reduce at the
  end of the epoch, matching keys by name.
  Reported in https://github.com/Lightning-AI/pytorch-lightning/issues/21264.
cluster: {gpus_per_node: 2}
trainer: {strategy: ddp, limit_train_batches: 3}
events:
  - {step: 2, ranks: [0], do: log, key: lonely, value: 3}
  - {step: 2, do: barrier}
expect:
  metrics: {lonely: 3}
