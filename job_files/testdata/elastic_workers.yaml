apiVersion: kubeflow.org/v1
kind: PyTorchJob
metadata:
  name: demo
spec:
  elasticPolicy:
    rdzvBackend: c10d
    minReplicas: 1
    maxReplicas: 64
    maxRestarts: 100
  pytorchReplicaSpecs:
    Worker:
      replicas: 3
      restartPolicy: OnFailure
      template:
        spec:
          containers:
            - name: pytorch
              image: training
              command: [/bin/bash, -c]
              args:
                - |
                  cd /work
                  torchrun --nnodes=3 --nproc_per_node=4 \
                    train.py --resume_from=/checkpoints
              resources:
                limits:
                  nvidia.com/gpu: "4"
