# What `try_outside quick` needs beside environment.yml. This is the oldest CMake that is supported.
channels:
  - conda-forge
  - nodefaults
dependencies:
  - cmake=3.25
  - ninja
  - rsync
