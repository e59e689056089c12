load("//tools/build:defs.bzl", "lockstep_library", "lockstep_test")

package(default_visibility = ["//mocks:__subpackages__"])

lockstep_library(
    name = "checks",
    srcs = glob(["*_check.cc"]),
    hdrs = glob(["*_check.h"]) + [
        "checks.h",
        "observation.h",
    ],
    torch = False,
    deps = [
        "//framework:digest",
        "//framework/host:machine",
        "//mocks/report:finding",
        "//mocks/report:text",
    ],
)

lockstep_library(
    name = "probe",
    srcs = ["probe.cc"],
    hdrs = ["probe.h"],
    deps = [
        ":checks",
        "//framework/strategies",
        "//mocks/gpu",
    ],
)

lockstep_test(
    name = "checks_test",
    deps = ["//testing:support"],
)
