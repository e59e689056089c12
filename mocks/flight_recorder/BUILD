load("//tools/build:defs.bzl", "lockstep_library", "lockstep_test")

package(default_visibility = ["//tools:__subpackages__"])

lockstep_library(
    name = "parse_json",
    srcs = ["internal/parse_json.cc"],
    hdrs = ["internal/parse_json.h"],
    torch = False,
    deps = ["//framework/state:plain_data"],
)

lockstep_library(
    name = "dumps",
    srcs = [
        "internal/authorship.cc",
        "internal/call_names.cc",
        "internal/dump_files.cc",
        "internal/dump_reader.cc",
    ],
    hdrs = [
        "internal/authorship.h",
        "internal/call_names.h",
        "internal/dump.h",
        "internal/dump_files.h",
        "internal/dump_reader.h",
    ],
    deps = [
        ":parse_json",
        "//mocks/report:records",
    ],
)

lockstep_library(
    name = "explain",
    srcs = [
        "internal/caveats.cc",
        "internal/explain.cc",
        "internal/job.cc",
        "internal/lanes.cc",
        "internal/pairing.cc",
        "internal/stale_dumps.cc",
        "internal/waits.cc",
    ],
    hdrs = [
        "internal/caveats.h",
        "internal/explain.h",
        "internal/job.h",
        "internal/lanes.h",
        "internal/pairing.h",
        "internal/stale_dumps.h",
        "internal/waits.h",
    ],
    deps = [
        ":dumps",
        "//mocks/internal/judge",
    ],
)

filegroup(
    name = "testdata",
    srcs = glob(["testdata/**"]),
)

lockstep_library(
    name = "fake_job",
    testonly = True,
    hdrs = ["internal/fake_job.h"],
    deps = [":explain"],
)

lockstep_test(
    name = "flight_recorder_test",
    srcs = [
        "dump_reader_test.cc",
        "explain_test.cc",
    ],
    data = [":testdata"],
    deps = [
        ":fake_job",
        "//framework/host:file_system",
    ],
)
