load("//tools/build:defs.bzl", "lockstep_library")

lockstep_library(
    name = "text",
    srcs = ["internal/text.cc"],
    hdrs = ["internal/text.h"],
    torch = False,
    visibility = [
        "//:testing_and_above",
        "//mocks:__subpackages__",
    ],
    deps = ["//framework:text"],
)

lockstep_library(
    name = "finding",
    hdrs = ["finding.h"],
    torch = False,
    visibility = ["//visibility:public"],
)

lockstep_library(
    name = "timeline",
    hdrs = ["timeline.h"],
    torch = False,
    visibility = ["//visibility:public"],
)

lockstep_library(
    name = "report",
    srcs = ["report.cc"],
    hdrs = [
        "report.h",
    ],
    visibility = ["//visibility:public"],
    deps = [
        ":finding",
        ":text",
        ":timeline",
        "//framework:errors",
    ],
)

lockstep_library(
    name = "records",
    srcs = [
        "internal/call_summary.cc",
        "internal/diagnosis.cc",
        "internal/gpu_findings.cc",
        "internal/process_record.cc",
        "internal/summary.cc",
    ],
    hdrs = [
        "internal/call_summary.h",
        "internal/diagnosis.h",
        "internal/gpu_findings.h",
        "internal/process_record.h",
        "internal/summary.h",
    ],
    visibility = [
        "//:testing_and_above",
        "//mocks:__subpackages__",
    ],
    deps = [
        ":report",
        "//framework:digest",
        "//framework/collectives:label",
        "//framework/host",
        "//mocks/launchers:launch",
    ],
)
