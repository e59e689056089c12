# A CMake user's machine, with the newest LibTorch that is supported.
channels:
  - conda-forge
  - nodefaults
dependencies:
  - clangxx=22.1.0
  - cli11=2.7.2
  - cmake
  - fmt
  - gmock=1.17.0
  - gtest=1.17.0
  - gxx=14.4.0
  - libtorch=2.14.1=cpu*
  - mold
  - ninja
  - nlohmann_json=3.12.0
  - yaml-cpp=0.8.0
