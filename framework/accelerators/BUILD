load("//tools/build:defs.bzl", "lockstep_library")

lockstep_library(
    name = "accelerators",
    hdrs = ["accelerator.h"],
    visibility = ["//visibility:public"],
    deps = ["//framework/plan"],
)
