name: Killed while writing its shard in the background
description: >
  One rank's writer dies while the others finish theirs. That folder never counts, and the job
  resumes from the one before. `lockstep explore` moves the kill to any rank and step.
cluster: {gpus_per_node: 4}
launcher: {restarts: 1}
trainer:
  strategy: {name: mesh, shard: 2, pipeline: 2}
  max_steps: 6
  checkpoint: {every_n_train_steps: 2, save_last: true, format: sharded, background: true}
model:
  transformer: {layers: 2, width: 8, heads: 2, vocabulary: 11, tied_embeddings: true, dropout: 0.1}
  optimizer: {kind: adamw, lr: 0.01}
data: {batch_size: 2, sequence: 4, train: {samples: 32}}
events:
  - {step: 3, ranks: [2], do: kill_during_checkpoint}
expect: {resumes_exactly: true, restarts: 1}
