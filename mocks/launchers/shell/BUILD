load("//tools/build:defs.bzl", "lockstep_library")

lockstep_library(
    name = "shell",
    srcs = [
        "arithmetic.cc",
        "commands.cc",
        "conditions.cc",
        "control.cc",
        "expansion.cc",
        "filters.cc",
        "syntax.cc",
    ],
    hdrs = glob(["*.h"]),
    torch = False,
    visibility = ["//mocks/launchers:__pkg__"],
    deps = [
        "//framework/text",
        "//mocks/launchers:options",
    ],
)
