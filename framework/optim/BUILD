load("//tools/build:defs.bzl", "lockstep_library")

lockstep_library(
    name = "optim",
    srcs = [
        "clipping.cc",
        "internal/optimizer_state.cc",
        "optimizers.cc",
        "scheduler.cc",
        "schedulers.cc",
    ],
    hdrs = [
        "clipping.h",
        "internal/optimizer_state.h",
        "optimizers.h",
        "scheduler.h",
        "schedulers.h",
    ],
    visibility = ["//visibility:public"],
    deps = [
        "//framework:require",
        "//framework/state",
    ],
)
