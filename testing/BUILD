load("//tools/build:defs.bzl", "lockstep_library", "lockstep_test")

package(default_visibility = ["//visibility:public"])

lockstep_library(
    name = "scratch_folder",
    srcs = ["scratch_folder.cc"],
    hdrs = ["scratch_folder.h"],
    torch = False,
    deps = ["//framework:errors"],
)

lockstep_library(
    name = "run",
    srcs = [
        "ranks.cc",
        "run.cc",
    ],
    hdrs = [
        "ranks.h",
        "run.h",
    ],
    deps = [
        ":scratch_folder",
        "//framework:require",
        "//framework/cluster",
        "//framework/collectives",
        "//mocks/launchers:launcher",
        "//mocks/sim",
    ],
)

lockstep_library(
    name = "matchers",
    testonly = True,
    srcs = ["matchers.cc"],
    hdrs = ["matchers.h"],
    deps = [
        "//mocks/report",
        "//third_party:gtest",
    ],
)

lockstep_test(
    name = "simulation_test",
    srcs = [
        "conformance_test.cc",
        "simulation_test.cc",
        "verdicts_test.cc",
    ],
    deps = [
        ":matchers",
        ":run",
    ],
)

lockstep_library(
    name = "metric_checker",
    srcs = ["metric_checker.cc"],
    hdrs = ["metric_checker.h"],
    deps = [
        ":run",
        "//framework:require",
        "//framework/metrics:metric",
    ],
)

lockstep_test(
    name = "metric_checker_test",
    deps = [":metric_checker"],
)

lockstep_library(
    name = "events",
    srcs = ["events.cc"],
    hdrs = ["events.h"],
    deps = [
        ":run",
        "//framework/callbacks",
    ],
)
