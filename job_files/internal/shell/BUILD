load("//tools/build:defs.bzl", "lockstep_library", "lockstep_test")

lockstep_library(
    name = "shell",
    srcs = [
        "arithmetic.cc",
        "commands.cc",
        "conditions.cc",
        "control.cc",
        "expansion.cc",
        "files.cc",
        "filters.cc",
        "streams.cc",
        "syntax.cc",
    ],
    hdrs = glob(["*.h"]),
    torch = False,
    visibility = [
        "//job_files:__pkg__",
        "//mocks/launchers:__pkg__",
    ],
    deps = [
        "//framework:text",
        "//job_files:options",
    ],
)

lockstep_test(
    name = "shell_test",
    torch = False,
    deps = [":shell"],
)
