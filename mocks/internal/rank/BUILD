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
        "call.cc",
        "rules.cc",
    ],
    hdrs = [
        "call.h",
        "rules.h",
    ],
    deps = [
        "//mocks/gpu",
        "//mocks/report:records",
    ],
)

lockstep_library(
    name = "rank",
    srcs = [
        "caller.cc",
        "capacity.cc",
        "rank.cc",
        "recorder.cc",
        "recording_backend.cc",
    ],
    hdrs = [
        "caller.h",
        "capacity.h",
        "rank.h",
        "rank_files.h",
        "rank_host.h",
        "recorder.h",
        "recording_backend.h",
    ],
    deps = [
        ":assertions",
        ":calls",
        "//mocks/internal/checks:probe",
        "//mocks/internal/judge",
    ],
)
