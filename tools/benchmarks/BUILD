load("//tools/build:defs.bzl", "lockstep_binary", "lockstep_library")

lockstep_binary(
    name = "metrics_benchmark",
    srcs = ["metrics_benchmark.cc"],
    deps = [
        "//framework:text",
        "//framework/metrics",
    ],
)

lockstep_library(
    name = "jobs",
    hdrs = ["jobs.h"],
    visibility = ["//tools/proof:__pkg__"],
    deps = ["//framework"],
)

lockstep_binary(
    name = "trainer_benchmark",
    testonly = True,
    srcs = ["trainer_benchmark.cc"],
    deps = [
        ":jobs",
        "//testing:pool",
        "//testing:run",
        "//third_party:benchmark",
    ],
)

lockstep_binary(
    name = "floor_benchmark",
    testonly = True,
    srcs = ["floor_benchmark.cc"],
    deps = [
        ":jobs",
        "//framework/strategies:plain_reducer",
        "//mocks/sim",
        "//mocks/sim:scheduler",
        "//testing:scratch_folder",
        "//third_party:benchmark",
    ],
)

lockstep_binary(
    name = "gloo_benchmark",
    srcs = ["gloo_benchmark.cc"],
    deps = [":jobs"],
)

lockstep_binary(
    name = "checkpoint_benchmark",
    srcs = ["checkpoint_benchmark.cc"],
    hot = False,
    deps = [
        "//framework",
        "//framework/checkpoint:placed",
    ],
)

lockstep_binary(
    name = "sharded_benchmark",
    srcs = ["sharded_benchmark.cc"],
    deps = [
        ":jobs",
        "//examples:llama",
    ],
)
