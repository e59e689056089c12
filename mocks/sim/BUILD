load("//tools/build:defs.bzl", "lockstep_library")

lockstep_library(
    name = "scheduler",
    srcs = [
        "internal/capacity.cc",
        "internal/freeze.cc",
        "internal/scheduler.cc",
    ],
    hdrs = [
        "internal/capacity.h",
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
    name = "assertions",
    hdrs = ["internal/assertions.h"],
    torch = False,
    visibility = ["//testing:__pkg__"],
    deps = ["//mocks/process:wire"],
)

lockstep_library(
    name = "calls",
    srcs = [
        "internal/arithmetic.cc",
        "internal/call.cc",
        "internal/caller.cc",
        "internal/rules.cc",
    ],
    hdrs = [
        "internal/arithmetic.h",
        "internal/call.h",
        "internal/caller.h",
        "internal/rules.h",
    ],
    visibility = ["//mocks:__subpackages__"],
    deps = [
        "//mocks/gpu",
        "//mocks/report:records",
    ],
)

lockstep_library(
    name = "sim",
    srcs = [
        "faults.cc",
        "internal/group.cc",
        "internal/history.cc",
        "internal/process.cc",
        "internal/process_globals.cc",
        "internal/recorder.cc",
        "internal/recording_backend.cc",
        "internal/rendezvous.cc",
        "internal/signals.cc",
        "internal/simulated_backend.cc",
        "internal/simulated_host.cc",
        "internal/workers.cc",
        "simulation.cc",
    ],
    hdrs = [
        "faults.h",
        "internal/group.h",
        "internal/history.h",
        "internal/observation_fields.h",
        "internal/process.h",
        "internal/process_globals.h",
        "internal/recorder.h",
        "internal/recording_backend.h",
        "internal/rendezvous.h",
        "internal/signals.h",
        "internal/simulated_backend.h",
        "internal/simulated_files.h",
        "internal/simulated_host.h",
        "internal/workers.h",
        "internal/world.h",
        "simulation.h",
    ],
    visibility = ["//visibility:public"],
    deps = [
        ":assertions",
        ":calls",
        ":scheduler",
        "//mocks/internal/checks:probe",
        "//mocks/report:records",
    ],
)
