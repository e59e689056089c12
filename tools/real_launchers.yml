# torchrun, for tools/real_launchers.
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python=3.11
  - pytorch=2.10.0=cpu_mkl*
