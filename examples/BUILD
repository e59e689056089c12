load("//scenarios:defs.bzl", "scenario_test")
load("//tools/build:defs.bzl", "lockstep_binary", "lockstep_library", "lockstep_test")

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

lockstep_library(
    name = "llama",
    hdrs = ["llama.h"],
    visibility = ["//tools/benchmarks:__pkg__"],
    deps = ["//framework"],
)

lockstep_binary(
    name = "language_model",
    srcs = ["language_model.cc"],
    data = ["//:manual"],
    deps = [":llama"],
)

lockstep_test(
    name = "llama_test",
    size = "medium",
    tags = ["gpu_tests"],
    deps = [
        ":llama",
        "//testing:support",
    ],
)

lockstep_binary(
    name = "tutorial/train",
    srcs = [
        "tutorial/circle.h",
        "tutorial/train.cc",
    ],
    hot = False,
    deps = ["//framework"],
)

lockstep_test(
    name = "examples_test",
    size = "medium",
    srcs = [
        "c10d_loop_test.cc",
        "docs_test.cc",
        "estimate_test.cc",
        "first_test.cc",
        "manual_test.cc",
        "meshes_test.cc",
        "training_test.cc",
        "tutorial/circle.h",
        "tutorial/train_test.cc",
        "tutorial_test.cc",
    ],
    data = glob([
        "*_test.cc",
        "tutorial/*.*",
    ]) + [
        ":tutorial/train",
        "//:manual",
        "//tools:lockstep",
    ],
    deps = [
        "//scenarios:estimate",
        "//scenarios:explore",
        "//testing",
    ],
)
