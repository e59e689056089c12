load("//tools/build:defs.bzl", "lockstep_library", "lockstep_test")
load(":defs.bzl", "scenario_test")

lockstep_library(
    name = "format",
    srcs = [
        "internal/document.cc",
        "internal/gpu_table.cc",
        "internal/schema.cc",
        "internal/units.cc",
    ],
    hdrs = [
        "internal/document.h",
        "internal/fields.h",
        "internal/gpu_table.h",
        "internal/schema.h",
        "internal/units.h",
        "scenario_error.h",
    ],
    hot = False,
    torch = False,
    visibility = ["//:scenarios_and_above"],
    deps = [
        "//framework:errors",
        "//framework:text",
        "//job_files:invisible",
        "//job_files:json_escapes",
        "//third_party:yaml",
    ],
)

lockstep_library(
    name = "scenarios",
    srcs = [
        "internal/data.cc",
        "internal/events.cc",
        "internal/metrics.cc",
        "internal/model.cc",
        "internal/optimizers.cc",
        "internal/options.cc",
        "internal/overlap_mistakes.cc",
        "internal/report_json.cc",
        "internal/transformer.cc",
        "internal/transformer_shape.cc",
        "scenario.cc",
    ],
    hdrs = [
        "internal/data.h",
        "internal/events.h",
        "internal/metrics.h",
        "internal/model.h",
        "internal/optimizers.h",
        "internal/options.h",
        "internal/overlap_mistakes.h",
        "internal/report_json.h",
        "internal/transformer.h",
        "internal/transformer_shape.h",
        "registry.h",
        "scenario.h",
    ],
    visibility = ["//visibility:public"],
    deps = [
        ":format",
        ":variations",
        "//framework",
        "//mocks/guests:shared",
        "//testing:events",
        "//testing:run",
    ],
)

lockstep_library(
    name = "simulate",
    srcs = ["internal/simulate.cc"],
    hdrs = ["internal/simulate.h"],
    hot = False,
    visibility = ["//tools:__pkg__"],
    deps = [
        ":scenarios",
        "//mocks/guests:supervisor",
        "//testing:refused",
    ],
)

lockstep_library(
    name = "test_main",
    testonly = True,
    srcs = ["internal/test_main.cc"],
    optimize = False,
    visibility = ["//visibility:public"],
    deps = [
        ":format",
        ":scenarios",
        "//testing:matchers",
    ],
)

filegroup(
    name = "library",
    srcs = glob(["library/**"]),
    visibility = ["//visibility:public"],
)

lockstep_test(
    name = "scenario_test",
    size = "medium",
    srcs = [
        "scenario_test.cc",
        "transformer_test.cc",
    ],
    data = glob(["samples/*"]) + [":library"],
    deps = [
        ":format",
        ":scenarios",
        "//testing:support",
        "//testing/reference",
    ],
)

lockstep_library(
    name = "drawing",
    srcs = [
        "internal/figures.cc",
        "internal/markup.cc",
    ],
    hdrs = [
        "internal/figures.h",
        "internal/markup.h",
    ],
    hot = False,
    torch = False,
    deps = [
        "//framework:digest",
        "//mocks/report:text",
        "//mocks/report:timeline",
    ],
)

lockstep_library(
    name = "pictures",
    srcs = [
        "junit.cc",
        "page.cc",
        "trace.cc",
    ],
    hdrs = ["pictures.h"],
    hot = False,
    visibility = ["//visibility:public"],
    deps = [
        ":drawing",
        ":scenarios",
        "//mocks/report:text",
    ],
)

lockstep_library(
    name = "variations",
    srcs = ["internal/variations.cc"],
    hdrs = ["internal/variations.h"],
    hot = False,
    torch = False,
    deps = [
        ":format",
        "//third_party:yaml",
    ],
)

lockstep_library(
    name = "forked_workers",
    srcs = ["internal/forked_workers.cc"],
    hdrs = ["internal/forked_workers.h"],
    torch = False,
    deps = [
        "//framework:errors",
        "//mocks/process:fork",
        "//testing:scratch_folder",
    ],
)

lockstep_library(
    name = "explore",
    srcs = [
        "explore.cc",
        "internal/trials.cc",
    ],
    hdrs = [
        "explore.h",
        "internal/trials.h",
    ],
    visibility = ["//visibility:public"],
    deps = [
        ":forked_workers",
        ":scenarios",
        ":variations",
        "//mocks/report:text",
        "//testing:seed",
    ],
)

lockstep_library(
    name = "playback",
    srcs = [
        "internal/estimate/durations.cc",
        "internal/estimate/playback.cc",
    ],
    hdrs = [
        "internal/estimate/drawing.h",
        "internal/estimate/durations.h",
        "internal/estimate/playback.h",
    ],
    torch = False,
    deps = [
        ":format",
        "//mocks/internal/dry:tape",
    ],
)

lockstep_library(
    name = "estimate",
    srcs = [
        "estimate.cc",
        "internal/estimate/dry_cluster.cc",
        "internal/estimate/pictures.cc",
        "internal/estimate/recording.cc",
        "internal/estimate/search.cc",
        "internal/estimate/summary.cc",
    ],
    hdrs = [
        "estimate.h",
        "internal/estimate/dry_cluster.h",
        "internal/estimate/recording.h",
        "internal/estimate/search.h",
        "internal/estimate/summary.h",
    ],
    hot = False,
    visibility = ["//visibility:public"],
    deps = [
        ":drawing",
        ":forked_workers",
        ":playback",
        ":scenarios",
        "//mocks/internal/dry",
    ],
)

lockstep_test(
    name = "estimate_test",
    size = "medium",
    deps = [
        ":estimate",
        "//testing:support",
    ],
)

lockstep_test(
    name = "search_test",
    size = "medium",
    srcs = [
        "explore_test.cc",
        "pictures_test.cc",
    ],
    data = [":library"],
    deps = [
        ":explore",
        ":pictures",
        "//testing:support",
    ],
)

scenario_test(
    name = "library_test",
    size = "medium",
    also_in_processes = True,
    folder = "library",
)

lockstep_test(
    name = "gpu_test",
    data = [":library"],
    tags = ["gpu_tests"],
    deps = [
        ":scenarios",
        "//testing:support",
    ],
)
