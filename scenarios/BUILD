load("//tools/build:defs.bzl", "lockstep_library", "lockstep_test")

lockstep_library(
    name = "format",
    srcs = [
        "internal/document.cc",
        "internal/schema.cc",
        "internal/units.cc",
    ],
    hdrs = [
        "internal/document.h",
        "internal/fields.h",
        "internal/schema.h",
        "internal/units.h",
        "scenario_error.h",
    ],
    torch = False,
    visibility = ["//:scenarios_and_above"],
    deps = [
        "//framework:errors",
        "//framework/text",
        "//third_party:yaml",
    ],
)

lockstep_library(
    name = "scenarios",
    srcs = [
        "internal/data.cc",
        "internal/events.cc",
        "internal/metrics.cc",
        "internal/model.cc",
        "internal/optimizers.cc",
        "internal/options.cc",
        "internal/report_json.cc",
        "scenario.cc",
    ],
    hdrs = [
        "internal/data.h",
        "internal/events.h",
        "internal/metrics.h",
        "internal/model.h",
        "internal/optimizers.h",
        "internal/options.h",
        "internal/report_json.h",
        "registry.h",
        "scenario.h",
    ],
    visibility = ["//visibility:public"],
    deps = [
        ":format",
        "//framework",
        "//testing:events",
        "//testing:run",
    ],
)

filegroup(
    name = "library",
    srcs = glob(["library/**"]),
    visibility = ["//visibility:public"],
)

lockstep_test(
    name = "scenario_test",
    size = "medium",
    data = glob(["samples/*"]) + [":library"],
    deps = [
        ":format",
        ":scenarios",
        "//testing:support",
        "//testing/reference",
    ],
)
