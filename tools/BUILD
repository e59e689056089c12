load("//tools/build:defs.bzl", "lockstep_binary", "lockstep_library")

lockstep_library(
    name = "run_command",
    srcs = ["run_command.cc"],
    hdrs = ["run_command.h"],
    deps = ["//scenarios"],
)

lockstep_binary(
    name = "lockstep",
    srcs = ["main.cc"],
    copts = ["-O0"],
    torch = False,
    visibility = ["//visibility:public"],
    deps = [":run_command"],
)
