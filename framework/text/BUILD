load("//tools/build:defs.bzl", "lockstep_library")

lockstep_library(
    name = "text",
    srcs = ["text.cc"],
    hdrs = ["text.h"],
    torch = False,
    visibility = ["//:__subpackages__"],
)
