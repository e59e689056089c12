load("//tools/build:defs.bzl", "lockstep_binary")

lockstep_binary(
    name = "metrics_benchmark",
    srcs = ["metrics_benchmark.cc"],
    deps = [
        "//framework/metrics",
        "//framework/text",
    ],
)
