# The Python of tools/with_python. Its PyTorch is built on the LibTorch of environment.yml.
channels:
  - conda-forge
  - nodefaults
dependencies:
  - accelerate=1.13.0
  - lightning=2.6.6
  - pytest=9.1.1
  - python=3.12
  - pytorch=2.10.0=cpu_mkl*
  - tensorboard=2.20.0
  - transformers=5.17.0
