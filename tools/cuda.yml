# The LibTorch that --config=cuda links, and the headers that NCCL's backend needs. It must be the
# release in environment.yml, whose compiler and headers build everything else.
channels:
  - conda-forge
  - nodefaults
dependencies:
  - cuda-crt-dev_linux-64=13.0
  - cuda-cudart-dev=13.0
  - cuda-version=13.0
  - fmt=12.1.0
  - libcublas-dev
  - libcusolver-dev
  - libcusparse-dev
  - libtorch=2.10.0=cuda130*
