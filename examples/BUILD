load("//scenarios:defs.bzl", "scenario_test")
load("//tools/build:defs.bzl", "lockstep_binary", "lockstep_library")

lockstep_binary(
    name = "classifier",
    srcs = ["classifier.cc"],
    visibility = ["//visibility:public"],
    deps = ["//framework"],
)

lockstep_library(
    name = "regressor",
    srcs = ["regressor.cc"],
    deps = [
        "//framework",
        "//scenarios",
    ],
    alwayslink = True,
)

scenario_test(
    name = "regressor_test",
    size = "small",
    also_in_processes = True,
    folder = "scenarios",
    deps = [":regressor"],
)
