load("//tools/build:defs.bzl", "lockstep_library")

package(default_visibility = ["//visibility:public"])

lockstep_library(
    name = "errors",
    hdrs = ["errors.h"],
    torch = False,
)
