load("//tools/build:defs.bzl", "lockstep_library")

lockstep_library(
    name = "module",
    srcs = [
        "hooks.cc",
        "internal/log_book.cc",
        "internal/metric_log.cc",
        "internal/running_totals.cc",
        "module.cc",
        "monitor.cc",
        "sequential.cc",
    ],
    hdrs = [
        "hooks.h",
        "internal/attachment.h",
        "internal/job_internals.h",
        "internal/log_book.h",
        "internal/metric_log.h",
        "internal/running_totals.h",
        "job.h",
        "log_options.h",
        "module.h",
        "monitor.h",
        "sequential.h",
    ],
    visibility = ["//visibility:public"],
    deps = [
        "//framework:require",
        "//framework/collectives",
        "//framework/data",
        "//framework/host",
        "//framework/layers",
        "//framework/metrics:metric",
        "//framework/optim",
        "//framework/plan",
        "//framework/state",
    ],
)
