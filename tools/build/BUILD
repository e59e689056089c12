load(":defs.bzl", "OPTIMIZE")
load(":pch.bzl", "precompiled_header")

package(default_visibility = ["//visibility:public"])

config_setting(
    name = "unoptimized",
    define_values = {"lockstep_optimize": "no"},
)

TORCH_HEADERS = [
    "fmt/format.h",
    "fmt/ranges.h",
    "torch/csrc/distributed/c10d/ProcessGroup.hpp",
    "torch/torch.h",
]

GTEST_HEADERS = [
    "gmock/gmock.h",
    "gtest/gtest.h",
    "nlohmann/json.hpp",
]

precompiled_header(
    name = "torch_pch",
    copts = OPTIMIZE,
    headers = TORCH_HEADERS,
)

precompiled_header(
    name = "torch_test_pch",
    headers = TORCH_HEADERS + GTEST_HEADERS,
)

precompiled_header(
    name = "test_pch",
    headers = GTEST_HEADERS,
)
