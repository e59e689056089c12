load("//tools/build:defs.bzl", "lockstep_library", "lockstep_test")

lockstep_library(
    name = "layers",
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
        "//framework:errors",
        "//framework:require",
        "//framework:shared_memory",
        "//framework/collectives",
        "//framework/state",
    ],
)

lockstep_test(
    name = "layers_test",
    srcs = glob(["*_test.cc"]),
    deps = ["//testing:support"],
)
