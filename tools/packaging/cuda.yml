# A CMake user's machine, with a CUDA LibTorch and the toolkit that LibTorch's CMake files look for.
channels:
  - conda-forge
  - nodefaults
dependencies:
  - clangxx=22.1.0
  - cmake
  - cuda-cudart-dev
  - cuda-driver-dev
  - cuda-nvcc
  - cuda-nvrtc-dev
  - cuda-nvtx-dev
  - cuda-version=13.0
  - fmt
  - gmock=1.17.0
  - gtest=1.17.0
  - gxx=14.4.0
  - libcublas-dev
  - libcufft-dev
  - libcurand-dev
  - libcusolver-dev
  - libcusparse-dev
  - libtorch=2.10.0=cuda130*
  - ninja
  - nlohmann_json=3.12.0
  - yaml-cpp=0.8.0
