load("//tools/build:defs.bzl", "lockstep_library")

lockstep_library(
    name = "loggers",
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
        "//framework:text",
        "//framework/host",
        "//framework/module",
    ],
)
