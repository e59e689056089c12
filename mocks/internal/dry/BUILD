load("//tools/build:defs.bzl", "lockstep_library", "lockstep_test")

package(default_visibility = ["//:scenarios_and_above"])

lockstep_library(
    name = "tape",
    hdrs = ["tape.h"],
    torch = False,
)

lockstep_library(
    name = "shapes",
    srcs = [
        "outline.cc",
        "shape_rules.cc",
    ],
    hdrs = [
        "outline.h",
        "shape_rules.h",
    ],
    hot = False,
    deps = [
        ":tape",
        "//mocks/gpu/internal:backend",
    ],
)

lockstep_library(
    name = "gpus",
    srcs = [
        "dry_gpus.cc",
        "dry_memory.cc",
        "ledger.cc",
        "tape_recorder.cc",
    ],
    hdrs = [
        "dry_gpus.h",
        "dry_memory.h",
        "ledger.h",
        "tape_recorder.h",
    ],
    deps = [
        ":shapes",
        "//mocks/internal/rank",
    ],
)

lockstep_library(
    name = "dry",
    srcs = [
        "dry_backend.cc",
        "dry_host.cc",
        "dry_job.cc",
        "exchange.cc",
    ],
    hdrs = [
        "dry_backend.h",
        "dry_host.h",
        "dry_job.h",
        "exchange.h",
    ],
    deps = [
        ":gpus",
        "//framework/callbacks",
        "//mocks/sim:scheduler",
    ],
)

lockstep_test(
    name = "dry_test",
    deps = [
        ":gpus",
        "//mocks/gpu/internal:fixture",
    ],
)
