load("//tools/build:defs.bzl", "lockstep_library", "lockstep_test")

lockstep_library(
    name = "judge",
    srcs = [
        "agreement.cc",
        "group.cc",
        "judge.cc",
        "launch_order.cc",
        "rendezvous.cc",
    ],
    hdrs = glob(["*.h"]),
    visibility = ["//mocks:__subpackages__"],
    deps = [
        "//mocks/internal/checks",
        "//mocks/report:records",
    ],
)

lockstep_test(
    name = "judge_test",
    deps = [":judge"],
)
