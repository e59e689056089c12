load("//tools/build:defs.bzl", "lockstep_library")

lockstep_library(
    name = "native",
    srcs = [
        "cuda_api.cc",
        "process_api.cc",
        "training_api.cc",
    ],
    hdrs = ["c_api.h"],
    hot = False,
    visibility = ["//tools:__pkg__"],
    deps = ["//mocks/guests:guest"],
    alwayslink = True,
)
