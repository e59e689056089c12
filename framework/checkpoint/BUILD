load("//tools/build:defs.bzl", "lockstep_library")

lockstep_library(
    name = "checkpoint",
    srcs = [
        "internal/file.cc",
        "internal/generators.cc",
        "weights.cc",
    ],
    hdrs = [
        "internal/file.h",
        "internal/fit.h",
        "internal/generators.h",
        "weights.h",
    ],
    visibility = ["//visibility:public"],
    deps = [
        "//framework:digest",
        "//framework:shared_memory",
        "//framework/collectives",
        "//framework/host",
        "//framework/module",
        "//framework/state",
    ],
)
