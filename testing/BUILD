load("//tools/build:defs.bzl", "lockstep_library", "lockstep_test")

package(default_visibility = ["//visibility:public"])

lockstep_library(
    name = "scratch_folder",
    srcs = ["scratch_folder.cc"],
    hdrs = ["scratch_folder.h"],
    torch = False,
    deps = ["//framework:errors"],
)

lockstep_library(
    name = "seed",
    srcs = ["seed.cc"],
    hdrs = [
        "internal/seed_in_use.h",
        "seed.h",
    ],
    torch = False,
    deps = [
        "//framework:require",
        "//framework:text",
    ],
)

lockstep_library(
    name = "replay_listener",
    testonly = True,
    srcs = ["internal/replay_listener.cc"],
    torch = False,
    visibility = ["//visibility:private"],
    deps = [
        ":seed",
        "//mocks/report:text",
        "//third_party:gtest",
    ],
    alwayslink = True,
)

lockstep_library(
    name = "refused",
    hdrs = ["internal/refused.h"],
    visibility = ["//:scenarios_and_above"],
    deps = [
        "//job_files:job_file",
        "//mocks/report",
    ],
)

lockstep_library(
    name = "run",
    srcs = [
        "free_port.cc",
        "internal/restarts.cc",
        "ranks.cc",
        "run.cc",
    ],
    hdrs = [
        "free_port.h",
        "internal/exit_status.h",
        "internal/restarts.h",
        "ranks.h",
        "run.h",
    ],
    deps = [
        ":refused",
        ":scratch_folder",
        ":seed",
        "//framework:require",
        "//framework/cluster",
        "//framework/collectives",
        "//mocks/launchers:launcher",
        "//mocks/process",
        "//mocks/sim",
    ],
)

lockstep_library(
    name = "assertions",
    testonly = True,
    srcs = ["internal/assertions.cc"],
    torch = False,
    visibility = ["//visibility:private"],
    deps = [
        "//mocks/internal/rank:assertions",
        "//third_party:gtest",
    ],
    alwayslink = True,
)

lockstep_library(
    name = "pool",
    testonly = True,
    srcs = [
        "internal/pool_keeper.cc",
        "pool.cc",
    ],
    hdrs = [
        "internal/pool_keeper.h",
        "pool.h",
    ],
    deps = [
        ":assertions",
        ":run",
    ],
)

lockstep_library(
    name = "gates",
    testonly = True,
    srcs = ["gates.cc"],
    hdrs = ["gates.h"],
    deps = [
        "//mocks/process",
        "//third_party:gtest",
    ],
)

lockstep_library(
    name = "matchers",
    testonly = True,
    srcs = ["matchers.cc"],
    hdrs = ["matchers.h"],
    deps = [
        ":assertions",
        ":replay_listener",
        "//mocks/report",
        "//third_party:gtest",
    ],
    alwayslink = True,
)

lockstep_library(
    name = "conformance",
    testonly = True,
    hdrs = [
        "internal/conformance.h",
        "internal/streams.h",
    ],
    visibility = ["//:__subpackages__"],
    deps = [
        ":gates",
        ":matchers",
        ":pool",
    ],
)

lockstep_test(
    name = "simulation_test",
    size = "medium",
    srcs = [
        "conformance_order_test.cc",
        "conformance_test.cc",
        "conformance_values_test.cc",
        "races_test.cc",
        "random_overlap_test.cc",
        "simulation_test.cc",
        "verdicts_test.cc",
    ],
    tags = ["gpu_tests"],
    deps = [
        ":conformance",
        ":run",
    ],
)

lockstep_library(
    name = "metric_checker",
    srcs = ["metric_checker.cc"],
    hdrs = ["metric_checker.h"],
    deps = [
        ":run",
        "//framework:require",
        "//framework/metrics:metric",
    ],
)

lockstep_test(
    name = "metric_checker_test",
    deps = [":metric_checker"],
)

lockstep_library(
    name = "events",
    srcs = ["events.cc"],
    hdrs = ["events.h"],
    deps = [
        ":run",
        "//framework:text",
        "//framework/callbacks",
        "//mocks/internal:shared_array",
    ],
)

lockstep_library(
    name = "toys",
    srcs = ["toys.cc"],
    hdrs = ["toys.h"],
    deps = ["//framework/callbacks"],
)

lockstep_library(
    name = "equivalence",
    testonly = True,
    srcs = [
        "equivalence.cc",
        "internal/difference.cc",
        "internal/replay.cc",
    ],
    hdrs = [
        "equivalence.h",
        "internal/difference.h",
        "internal/replay.h",
    ],
    deps = [
        ":events",
        ":run",
        "//framework",
        "//framework:require",
        "//third_party:gtest",
    ],
)

# What a user's test links.
lockstep_library(
    name = "testing",
    testonly = True,
    hdrs = ["testing.h"],
    deps = [
        ":equivalence",
        ":events",
        ":gates",
        ":matchers",
        ":metric_checker",
        ":pool",
        ":run",
        ":toys",
        "//framework",
        "//mocks",
    ],
)

# What the project's own tests share.
lockstep_library(
    name = "support",
    testonly = True,
    hdrs = [
        "internal/awkward_parts.h",
        "internal/support.h",
    ],
    visibility = ["//:__subpackages__"],
    deps = [
        ":testing",
        "//framework:require",
    ],
)

lockstep_test(
    name = "launch_test",
    tags = ["gpu_tests"],
    deps = [
        ":gates",
        ":matchers",
        ":run",
        ":scratch_folder",
        "//framework",
        "//mocks/gpu:visible_devices",
    ],
)

lockstep_test(
    name = "faults_test",
    srcs = [
        "equivalence_test.cc",
        "faults_test.cc",
    ],
    deps = [
        ":support",
        "//testing/reference",
    ],
)

lockstep_test(
    name = "harness_test",
    size = "medium",
    srcs = [
        "harness_test.cc",
        "pool_test.cc",
        "process_test.cc",
    ],
    deps = [
        ":support",
        "//mocks/process:fork",
    ],
)

lockstep_test(
    name = "gpu_mode_test",
    tags = ["gpu_tests"],
    deps = [":support"],
)
