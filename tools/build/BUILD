load(":pch.bzl", "precompiled_header")

package(default_visibility = ["//visibility:public"])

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
    copts = ["-O2"],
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
