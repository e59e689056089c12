load("//tools/build:defs.bzl", "lockstep_library")

lockstep_library(
    name = "shared_array",
    hdrs = ["shared_array.h"],
    torch = False,
    visibility = ["//:__subpackages__"],
)
