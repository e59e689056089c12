load("@rules_cc//cc:defs.bzl", "cc_library")
load("//tools/build:defs.bzl", "lockstep_library")

package(default_visibility = ["//visibility:public"])

lockstep_library(
    name = "machine",
    hdrs = [
        "machine.h",
        "variables.h",
        "warning.h",
    ],
    torch = False,
)

lockstep_library(
    name = "file_system",
    srcs = ["file_system.cc"],
    hdrs = [
        "file_system.h",
        "internal/descriptor.h",
    ],
    torch = False,
    deps = ["//framework:errors"],
)

lockstep_library(
    name = "children",
    srcs = ["internal/children.cc"],
    hdrs = ["internal/children.h"],
    torch = False,
    visibility = ["//visibility:private"],
    deps = [
        ":file_system",
        ":machine",
    ],
)

cc_library(
    name = "gloo_declarations",
    hdrs = glob(["internal/gloo_declarations/**/*.h"]),
    includes = ["internal/gloo_declarations"],
    visibility = ["//visibility:private"],
)

lockstep_library(
    name = "host",
    srcs = [
        "host.cc",
        "internal/gloo.cc",
        "internal/network.cc",
        "internal/workers.cc",
        "process_group.cc",
        "spawn.cc",
    ],
    hdrs = [
        "forwarding_host.h",
        "host.h",
        "internal/gloo.h",
        "internal/network.h",
        "internal/workers.h",
        "notes.h",
        "observer.h",
        "process_group.h",
        "spawn.h",
    ],
    deps = [
        ":children",
        ":file_system",
        ":gloo_declarations",
        ":machine",
    ],
)
