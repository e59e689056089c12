# Everything that builds, tests and lints Lockstep. tools/bazel installs it on first use.
channels:
  - conda-forge
  - nodefaults
dependencies:
  - bazel=7.7.1
  - benchmark=1.9.5
  - buildifier=8.5.1
  - clang-tools=22.1.0
  - clangxx=22.1.0
  - cli11=2.7.2
  - fmt=12.1.0
  - gmock=1.17.0
  - gtest=1.17.0
  - gxx=14.4.0
  - libtorch=2.10.0=cpu_mkl*
  - mold=2.40.4
  - mypy=2.3.0
  - nlohmann_json=3.12.0
  - python=3.11
  - ruff=0.16.9
  - shellcheck=0.11.0
  - yaml-cpp=0.8.0
