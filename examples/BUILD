load("//tools/build:defs.bzl", "lockstep_binary")

lockstep_binary(
    name = "classifier",
    srcs = ["classifier.cc"],
    visibility = ["//visibility:public"],
    deps = ["//framework"],
)
