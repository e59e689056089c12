load("//tools/build:defs.bzl", "lockstep_library")

package(default_visibility = [
    "//:testing_and_above",
    "//mocks:__subpackages__",
])

lockstep_library(
    name = "mode",
    srcs = ["mode.cc"],
    hdrs = ["mode.h"],
    torch = False,
    deps = [
        "//framework:errors",
        "//framework:text",
    ],
)

lockstep_library(
    name = "fork",
    srcs = ["internal/fork.cc"],
    hdrs = [
        "internal/fork.h",
    ],
    torch = False,
    deps = [
        "//framework:errors",
        "//framework/host:child_process",
    ],
)

# What a real process needs, which is nothing of the simulator.
lockstep_library(
    name = "supervised",
    srcs = [
        "internal/gated_backend.cc",
        "internal/loopback_network.cc",
        "internal/messages.cc",
        "internal/nccl_over_gloo.cc",
        "internal/real_call.cc",
        "internal/real_gpus.cc",
        "internal/supervised_host.cc",
        "internal/supervised_process.cc",
    ],
    hdrs = [
        "internal/gated_backend.h",
        "internal/loopback_network.h",
        "internal/messages.h",
        "internal/nccl_over_gloo.h",
        "internal/real_call.h",
        "internal/real_gpus.h",
        "internal/supervised_host.h",
        "internal/supervised_process.h",
    ],
    deps = [
        ":fork",
        ":mode",
        "//framework:text",
        "//framework/state",
        "//mocks/internal/rank",
    ],
)

lockstep_library(
    name = "process",
    srcs = [
        "internal/stand_in.cc",
        "internal/supervisor.cc",
        "processes.cc",
    ],
    hdrs = [
        "internal/stand_in.h",
        "internal/supervisor.h",
        "processes.h",
    ],
    visibility = ["//visibility:public"],
    deps = [
        ":supervised",
        "//mocks/sim",
    ],
)
