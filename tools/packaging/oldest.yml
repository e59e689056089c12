# A CMake user's machine, with the oldest LibTorch and CMake that are supported.
channels:
  - conda-forge
  - nodefaults
dependencies:
  - check-jsonschema
  - clangxx=22.1.0
  - cli11=2.7.2
  - cmake=3.25
  - fmt
  - gmock=1.17.0
  - gtest=1.17.0
  - gxx=14.4.0
  - libtorch=2.10.0=cpu_mkl*
  - ninja
  - nlohmann_json=3.12.0
  - yaml-cpp=0.8.0
