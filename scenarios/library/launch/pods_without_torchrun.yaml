version: 1
name: A PyTorchJob counts pods
description: >
  The operator starts one process in each pod, however many GPUs it has.
  Reported in https://github.com/kubeflow/trainer/issues/1872.
cluster: {nodes: 2, gpus_per_node: 8}
launcher: {kind: kubeflow, workers: 1}
trainer: {strategy: ddp, max_steps: 2}
expect: {environment: kubeflow, world_size: 2, main_address: job-master-0, findings: [idle_gpus]}
