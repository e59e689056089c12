load("//tools/build:defs.bzl", "lockstep_library")

package(default_visibility = [
    "//:testing_and_above",
    "//mocks:__subpackages__",
])

lockstep_library(
    name = "shared_array",
    hdrs = ["internal/shared_array.h"],
    torch = False,
)

lockstep_library(
    name = "wire",
    hdrs = ["internal/wire.h"],
    torch = False,
)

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
    hdrs = ["internal/fork.h"],
    torch = False,
    deps = [
        ":wire",
        "//framework:errors",
        "//framework/host:child_process",
    ],
)

lockstep_library(
    name = "process",
    srcs = [
        "internal/forked_host.cc",
        "internal/gated_backend.cc",
        "internal/hardware.cc",
        "internal/messages.cc",
        "internal/proxy.cc",
        "internal/real_call.cc",
        "internal/uplink.cc",
        "processes.cc",
    ],
    hdrs = [
        "internal/forked_host.h",
        "internal/gated_backend.h",
        "internal/hardware.h",
        "internal/messages.h",
        "internal/proxy.h",
        "internal/real_call.h",
        "internal/uplink.h",
        "processes.h",
    ],
    visibility = ["//visibility:public"],
    deps = [
        ":fork",
        ":mode",
        "//framework:text",
        "//framework/state",
        "//mocks/sim",
    ],
)
