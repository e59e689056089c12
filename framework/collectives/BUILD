load("//tools/build:defs.bzl", "lockstep_library")

package(default_visibility = ["//visibility:public"])

lockstep_library(
    name = "label",
    srcs = ["label.cc"],
    hdrs = ["label.h"],
    torch = False,
)

lockstep_library(
    name = "collectives",
    srcs = ["communicator.cc"],
    hdrs = ["communicator.h"],
    deps = [
        ":label",
        "//framework:digest",
        "//framework/state",
    ],
)
