load("//tools/build:defs.bzl", "lockstep_library", "lockstep_test")

lockstep_library(
    name = "optim",
    srcs = [
        "clipping.cc",
        "internal/optimizer_codec.cc",
        "internal/optimizer_state.cc",
        "optimizers.cc",
        "scheduler.cc",
        "schedulers.cc",
        "warm_up.cc",
        "zero_redundancy_optimizer.cc",
    ],
    hdrs = [
        "clipping.h",
        "internal/optimizer_codec.h",
        "internal/optimizer_state.h",
        "optimizers.h",
        "scheduler.h",
        "schedulers.h",
        "warm_up.h",
        "zero_redundancy_optimizer.h",
    ],
    visibility = ["//visibility:public"],
    deps = [
        "//framework:overrides",
        "//framework:require",
        "//framework/collectives",
        "//framework/state",
    ],
)

lockstep_test(
    name = "schedulers_test",
    size = "medium",
    srcs = glob(["*_test.cc"]),
    deps = [
        ":optim",
        "//testing/reference",
    ],
)
