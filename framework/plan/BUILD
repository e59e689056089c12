load("//tools/build:defs.bzl", "lockstep_library")

package(default_visibility = ["//visibility:public"])

lockstep_library(
    name = "plan",
    hdrs = ["plan.h"],
    torch = False,
    deps = ["//framework/host:machine"],
)
