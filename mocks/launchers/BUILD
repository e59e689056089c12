load("//tools/build:defs.bzl", "lockstep_library")

package(default_visibility = ["//visibility:public"])

lockstep_library(
    name = "launch",
    hdrs = ["launch.h"],
    torch = False,
    deps = ["//framework/host:machine"],
)
