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
