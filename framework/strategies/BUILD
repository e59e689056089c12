load("//tools/build:defs.bzl", "lockstep_library", "lockstep_test")

lockstep_library(
    name = "strategies",
    srcs = glob(
        [
            "*.cc",
            "internal/*.cc",
        ],
        exclude = ["*_test.cc"],
    ),
    hdrs = glob([
        "*.h",
        "internal/*.h",
    ]),
    visibility = ["//visibility:public"],
    deps = [
        "//framework:require",
        "//framework:text",
        "//framework/accelerators",
        "//framework/checkpoint",
        "//framework/module",
    ],
)

lockstep_test(
    name = "strategies_test",
    size = "medium",
    srcs = glob(["*_test.cc"]),
    tags = ["gpu_tests"],
    deps = ["//testing:support"],
)
