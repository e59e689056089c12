load("//tools/build:defs.bzl", "lockstep_library")

lockstep_library(
    name = "scheduler",
    srcs = [
        "internal/freeze.cc",
        "internal/scheduler.cc",
    ],
    hdrs = [
        "internal/freeze.h",
        "internal/scheduler.h",
    ],
    torch = False,
    visibility = ["//tools/benchmarks:__pkg__"],
    deps = [
        "//framework:digest",
        "//framework:errors",
    ],
)

lockstep_library(
    name = "sim",
    srcs = [
        "faults.cc",
        "internal/arithmetic.cc",
        "internal/collectives.cc",
        "internal/history.cc",
        "internal/process_globals.cc",
        "internal/signals.cc",
        "internal/simulated_backend.cc",
        "internal/simulated_host.cc",
        "internal/simulated_process.cc",
        "internal/workers.cc",
        "simulation.cc",
    ],
    hdrs = glob(
        ["**/*.h"],
        exclude = [
            "internal/freeze.h",
            "internal/scheduler.h",
        ],
    ),
    visibility = ["//visibility:public"],
    deps = [
        ":scheduler",
        "//mocks/internal/rank",
    ],
)
