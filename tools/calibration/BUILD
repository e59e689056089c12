load("//tools/build:defs.bzl", "lockstep_binary", "lockstep_library")

lockstep_library(
    name = "published",
    srcs = ["published.cc"],
    hdrs = ["published.h"],
    data = ["published.json"],
    hot = False,
    visibility = ["//tools:__pkg__"],
    deps = ["//scenarios:estimate"],
)

lockstep_binary(
    name = "calibrate",
    srcs = ["calibrate.cc"],
    hot = False,
    deps = [":published"],
)
