# The Python libraries that the benchmarks compare Lockstep with.
channels:
  - conda-forge
  - nodefaults
dependencies:
  - lightning=2.6.6
  - pytorch=2.14.1=cpu*
  - torchmetrics=1.9.0
