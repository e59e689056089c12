load("//tools/build:defs.bzl", "lockstep_library")

lockstep_library(
    name = "checkpoint",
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
        "//framework:digest",
        "//framework:shared_memory",
        "//framework/collectives",
        "//framework/host",
        "//framework/module",
        "//framework/state",
    ],
)
