load("//tools/build:defs.bzl", "lockstep_library")

package(default_visibility = ["//visibility:public"])

lockstep_library(
    name = "launch",
    hdrs = ["launch.h"],
    torch = False,
    deps = ["//framework/host:machine"],
)

lockstep_library(
    name = "fake_machine",
    hdrs = ["fake_machine.h"],
    torch = False,
    deps = [
        "//framework:errors",
        "//framework/host:machine",
    ],
)

lockstep_library(
    name = "options",
    srcs = [
        "internal/options.cc",
        "internal/unknown.cc",
    ],
    hdrs = [
        "internal/options.h",
        "internal/refusal.h",
        "internal/unknown.h",
    ],
    torch = False,
    visibility = ["//visibility:private"],
    deps = [
        ":launch",
        "//framework:errors",
        "//framework/text",
    ],
)

lockstep_library(
    name = "slurm",
    srcs = glob(["internal/slurm_*.cc"]),
    hdrs = glob(["internal/slurm_*.h"]),
    torch = False,
    visibility = ["//visibility:private"],
    deps = [
        ":options",
        "//framework/cluster:host_list",
    ],
)

lockstep_library(
    name = "launcher",
    srcs = ["launcher.cc"],
    hdrs = ["launcher.h"],
    torch = False,
    deps = [
        ":launch",
        ":slurm",
    ],
)
