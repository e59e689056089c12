load("//tools/build:defs.bzl", "lockstep_library", "lockstep_test")

lockstep_library(
    name = "trainer",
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
        "//framework:overrides",
        "//framework/callbacks",
        "//framework/checkpoint:placed",
        "//framework/loggers",
        "//framework/plan:resolve",
        "//framework/precision",
        "//framework/strategies",
    ],
)

lockstep_test(
    name = "trainer_test",
    size = "medium",
    srcs = glob(["*_test.cc"]),
    deps = [
        "//framework/checkpoint/samples",
        "//testing:support",
        "//testing/reference",
    ],
)
