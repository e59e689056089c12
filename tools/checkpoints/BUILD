load("//tools/build:defs.bzl", "lockstep_binary")

lockstep_binary(
    name = "write_sample",
    srcs = ["write_sample.cc"],
    deps = [
        "//framework/checkpoint/samples",
        "//testing:run",
    ],
)
