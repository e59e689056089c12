load("//tools/build:defs.bzl", "lockstep_library")

lockstep_library(
    name = "precision",
    srcs = ["precision.cc"],
    hdrs = ["precision.h"],
    visibility = ["//visibility:public"],
    deps = [
        "//framework:require",
        "//framework:shared_memory",
        "//framework/collectives",
        "//framework/data",
        "//framework/plan",
        "//framework/state",
    ],
)
