load("//tools/build:defs.bzl", "lockstep_library")

package(default_visibility = ["//mocks:__subpackages__"])

lockstep_library(
    name = "assertions",
    hdrs = ["assertions.h"],
    torch = False,
    visibility = ["//testing:__pkg__"],
)

lockstep_library(
    name = "calls",
    srcs = [
        "arithmetic.cc",
        "call.cc",
        "layout.cc",
        "rules.cc",
    ],
    hdrs = [
        "arithmetic.h",
        "call.h",
        "layout.h",
        "rules.h",
    ],
    deps = [
        "//mocks/gpu",
        "//mocks/gpu/internal:state",
        "//mocks/report:records",
    ],
)

lockstep_library(
    name = "rank",
    srcs = [
        "caller.cc",
        "capacity.cc",
        "order_findings.cc",
        "queued_work.cc",
        "rank.cc",
        "recorder.cc",
        "recording_backend.cc",
    ],
    hdrs = [
        "caller.h",
        "capacity.h",
        "order_findings.h",
        "posted_call.h",
        "queued_work.h",
        "rank.h",
        "rank_files.h",
        "rank_host.h",
        "recorder.h",
        "recording_backend.h",
    ],
    deps = [
        ":assertions",
        ":calls",
        "//framework/layers",
        "//mocks/gpu/internal:backend",
        "//mocks/internal/checks:probe",
        "//mocks/internal/judge",
    ],
)
