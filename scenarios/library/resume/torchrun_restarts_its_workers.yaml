name: torchrun restarts its workers
description: One worker's death restarts all of them, as often as --max-restarts allows.
cluster: {nodes: 2, gpus_per_node: 2}
launcher: {kind: torchrun, options: --nproc-per-node=2 --max-restarts=1}
trainer:
  strategy: ddp
  max_steps: 8
  checkpoint: {every_n_train_steps: 4}
events:
  - {step: 5, ranks: [3], do: kill}
expect:
  resumes_exactly: true
  restarts: 1
  ranks:
    3: {steps: 8}
