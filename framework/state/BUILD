load("//tools/build:defs.bzl", "lockstep_library")

lockstep_library(
    name = "state",
    srcs = [
        "pickle.cc",
        "state.cc",
    ],
    hdrs = [
        "pickle.h",
        "state.h",
    ],
    visibility = ["//visibility:public"],
    deps = ["//framework:errors"],
)
