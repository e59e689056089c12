load("//tools/build:defs.bzl", "lockstep_library")

package(default_visibility = ["//mocks/gpu:__pkg__"])

lockstep_library(
    name = "state",
    srcs = [
        "generator.cc",
        "memory.cc",
        "process.cc",
    ],
    hdrs = [
        "generator.h",
        "memory.h",
        "process.h",
    ],
    deps = [
        "//mocks/gpu:visible_devices",
        "//mocks/internal:shared_array",
    ],
)

lockstep_library(
    name = "backend",
    srcs = [
        "attention.cc",
        "cpu_call.cc",
        "cpu_fallback.cc",
        "cuda_only_kernels.cc",
        "cuda_rules.cc",
        "runtime.cc",
        "storage_kernels.cc",
    ],
    hdrs = [
        "cpu_call.h",
        "cuda_rules.h",
        "registration.h",
    ],
    deps = [":state"],
)

lockstep_library(
    name = "fixture",
    testonly = True,
    hdrs = ["fixture.h"],
    deps = [
        "//mocks/gpu",
        "//third_party:gtest",
    ],
)
