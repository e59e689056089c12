load("//tools/build:defs.bzl", "lockstep_library", "lockstep_test")

# What a metric of your own, and the Trainer, need.
lockstep_library(
    name = "metric",
    srcs = [
        "accumulator.cc",
        "composition.cc",
        "internal/metric_state.cc",
    ],
    hdrs = [
        "accumulator.h",
        "composition.h",
        "inputs.h",
        "internal/metric_access.h",
        "internal/metric_state.h",
        "metric.h",
        "reduction.h",
    ],
    visibility = ["//visibility:public"],
    deps = [
        "//framework/collectives:uneven",
        "//framework/state",
    ],
)

lockstep_library(
    name = "metrics",
    srcs = [
        "aggregation.cc",
        "classification.cc",
        "internal/labels.cc",
        "perplexity.cc",
        "ranking.cc",
        "regression.cc",
    ],
    hdrs = [
        "aggregation.h",
        "classification.h",
        "classification_options.h",
        "internal/labels.h",
        "metrics.h",
        "perplexity.h",
        "ranking.h",
        "regression.h",
    ],
    visibility = ["//visibility:public"],
    deps = [
        ":metric",
        "//framework:require",
    ],
)

lockstep_test(
    name = "metrics_test",
    srcs = [
        "metric_test.cc",
        "reference_test.cc",
        "values_test.cc",
    ],
    deps = [
        ":metrics",
        "//mocks/gpu",
        "//testing:matchers",
        "//testing:metric_checker",
        "//testing:pool",
        "//testing:run",
        "//testing:support",
        "//testing/reference",
    ],
)
