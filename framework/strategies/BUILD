load("//tools/build:defs.bzl", "lockstep_library", "lockstep_test")

lockstep_library(
    name = "plain_reducer",
    hdrs = ["internal/plain_reducer.h"],
    visibility = [
        "//mocks/gpu:__pkg__",
        "//mocks/internal/checks:__pkg__",
        "//tools/benchmarks:__pkg__",
    ],
)

lockstep_library(
    name = "strategies",
    srcs = glob(
        [
            "*.cc",
            "internal/**/*.cc",
        ],
        exclude = ["*_test.cc"],
    ),
    hdrs = glob(
        [
            "*.h",
            "internal/**/*.h",
        ],
        exclude = ["internal/plain_reducer.h"],
    ),
    visibility = ["//visibility:public"],
    deps = [
        ":plain_reducer",
        "//framework:inherited",
        "//framework:operator_inputs",
        "//framework:require",
        "//framework:shared_memory",
        "//framework:text",
        "//framework/accelerators",
        "//framework/checkpoint",
        "//framework/layers",
        "//framework/module",
        "//framework/precision",
    ],
)

lockstep_test(
    name = "strategies_test",
    size = "medium",
    srcs = [
        "ddp_test.cc",
        "equivalence_test.cc",
        "strategies_test.cc",
        "whole_model_test.cc",
    ],
    tags = ["gpu_tests"],
    deps = ["//testing:support"],
)

lockstep_test(
    name = "block_reuse_test",
    deps = ["//testing:support"],
)

lockstep_test(
    name = "mesh_test",
    size = "medium",
    deps = ["//testing:support"],
)

lockstep_test(
    name = "awkward_models_test",
    size = "medium",
    deps = ["//testing:support"],
)
