load("//tools/build:defs.bzl", "lockstep_library")

lockstep_library(
    name = "scheduler",
    srcs = [
        "internal/scheduler.cc",
        "internal/thread_stopper.cc",
    ],
    hdrs = [
        "internal/scheduler.h",
        "internal/thread_stopper.h",
    ],
    torch = False,
    visibility = [
        "//mocks/internal/dry:__pkg__",
        "//tools/benchmarks:__pkg__",
    ],
    deps = [
        "//framework:digest",
        "//framework:errors",
    ],
)

lockstep_library(
    name = "sim",
    srcs = [
        "faults.cc",
        "internal/background_task.cc",
        "internal/collectives.cc",
        "internal/lane_recorder.cc",
        "internal/process_globals.cc",
        "internal/signals.cc",
        "internal/simulated_backend.cc",
        "internal/simulated_host.cc",
        "internal/simulated_process.cc",
        "internal/spawned_calls.cc",
        "simulation.cc",
    ],
    hdrs = glob(
        ["**/*.h"],
        exclude = [
            "internal/thread_stopper.h",
            "internal/scheduler.h",
        ],
    ),
    visibility = ["//visibility:public"],
    deps = [
        ":scheduler",
        "//mocks/internal/rank",
    ],
)
