# What pip needs to build the Python package. docs/python.md names the same.
channels:
  - conda-forge
  - nodefaults
dependencies:
  - cli11
  - cmake
  - gmock
  - gxx=14
  - ninja
  - nlohmann_json
  - pip
  - python=3.12
  - pytorch=2.10.0=cpu*
  - scikit-build-core
  - yaml-cpp=0.8
