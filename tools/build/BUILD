load(":defs.bzl", "OPTIMIZE")
load(":pch.bzl", "precompiled_header")

package(default_visibility = ["//visibility:public"])

config_setting(
    name = "unoptimized",
    define_values = {"lockstep_optimize": "no"},
)

# For tools that report on files by their place on disk: clang-tidy and editors.
config_setting(
    name = "separate_sources",
    define_values = {"lockstep_units": "no"},
)

PLAIN_HEADERS = [
    "algorithm",
    "chrono",
    "filesystem",
    "fmt/format.h",
    "fmt/ranges.h",
    "functional",
    "future",
    "iostream",
    "map",
    "nlohmann/json.hpp",
    "set",
    "span",
    "sstream",
]

TORCH_HEADERS = [
    "torch/csrc/distributed/c10d/ProcessGroup.hpp",
    "torch/torch.h",
]

GTEST_HEADERS = [
    "gmock/gmock.h",
    "gtest/gtest.h",
]

precompiled_header(
    name = "plain_pch",
    copts = OPTIMIZE,
    headers = PLAIN_HEADERS,
)

precompiled_header(
    name = "torch_pch",
    copts = OPTIMIZE,
    headers = PLAIN_HEADERS + TORCH_HEADERS,
)

precompiled_header(
    name = "test_pch",
    headers = PLAIN_HEADERS + GTEST_HEADERS,
)

precompiled_header(
    name = "torch_test_pch",
    headers = PLAIN_HEADERS + TORCH_HEADERS + GTEST_HEADERS,
)
