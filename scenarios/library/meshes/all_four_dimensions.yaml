name: A transformer on replicas, shards, tensor ranks and stages
description: A kill loses one step. Dropout, recomputation and the warm-up must all resume exactly.
cluster: {nodes: 2, gpus_per_node: 8}
launcher: {kind: torchrun, options: --nnodes 2 --nproc-per-node 8, restarts: 1}
trainer:
  strategy: {name: mesh, replicate: 2, shard: 2, tensor: 2, pipeline: 2, microbatches: 2}
  max_steps: 4
  gradient_clip_val: 1
  seed_each_rank: true
  checkpoint: {every_n_train_steps: 2}
model:
  transformer: {layers: 2, width: 8, heads: 2, vocabulary: 11, tied_embeddings: true, dropout: 0.1}
  recompute: selective
  optimizer: {kind: adamw, lr: 0.01}
  scheduler: {kind: cosine, t_max: 3, interval: step, warm_up: 1}
data: {batch_size: 2, sequence: 4, train: {samples: 32}}
events:
  - {step: 3, ranks: [13], do: kill}
sim_only: Sixteen real processes take too long to start.
expect: {resumes_exactly: true, restarts: 1, world_size: 16}
