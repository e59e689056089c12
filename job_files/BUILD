load("//tools/build:defs.bzl", "lockstep_library", "lockstep_test")

package(default_visibility = ["//visibility:public"])

lockstep_library(
    name = "launch",
    hdrs = ["launch.h"],
    torch = False,
    deps = ["//framework/host:machine"],
)

lockstep_library(
    name = "visible_devices",
    srcs = ["visible_devices.cc"],
    hdrs = ["visible_devices.h"],
    torch = False,
)

lockstep_library(
    name = "options",
    srcs = [
        "internal/options.cc",
        "internal/unknown.cc",
    ],
    hdrs = [
        "internal/options.h",
        "internal/refusal.h",
        "internal/unknown.h",
    ],
    hot = False,
    torch = False,
    visibility = [
        ":__subpackages__",
        "//mocks/launchers:__pkg__",
    ],
    deps = [
        ":launch",
        "//framework:errors",
        "//framework:text",
    ],
)

lockstep_library(
    name = "slurm",
    srcs = glob(["internal/slurm_*.cc"]),
    hdrs = glob(["internal/slurm_*.h"]),
    hot = False,
    torch = False,
    visibility = ["//mocks/launchers:__pkg__"],
    deps = [
        ":options",
        "//framework/cluster:host_list",
    ],
)

lockstep_library(
    name = "torchrun",
    srcs = ["internal/torchrun.cc"],
    hdrs = [
        "internal/addresses.h",
        "internal/process.h",
        "internal/torchrun.h",
    ],
    hot = False,
    torch = False,
    visibility = ["//mocks/launchers:__pkg__"],
    deps = [
        ":options",
        ":visible_devices",
    ],
)

lockstep_library(
    name = "mpirun",
    srcs = ["internal/mpirun.cc"],
    hdrs = ["internal/mpirun.h"],
    hot = False,
    torch = False,
    visibility = ["//mocks/launchers:__pkg__"],
    deps = [":options"],
)

lockstep_library(
    name = "kubeflow",
    srcs = [
        "internal/kubeflow.cc",
        "internal/manifest.cc",
    ],
    hdrs = [
        "internal/kubeflow.h",
        "internal/manifest.h",
        "internal/yaml_field.h",
    ],
    hot = False,
    torch = False,
    visibility = ["//mocks/launchers:__pkg__"],
    deps = [
        ":slurm",
        "//job_files/internal/shell",
        "//third_party:yaml",
    ],
)

lockstep_library(
    name = "schedulers",
    srcs = [
        "internal/allocation.cc",
        "internal/lsf.cc",
        "internal/pbs.cc",
    ],
    hdrs = [
        "internal/allocation.h",
        "internal/lsf.h",
        "internal/pbs.h",
    ],
    hot = False,
    torch = False,
    visibility = ["//mocks/launchers:__pkg__"],
    deps = [
        ":mpirun",
        ":slurm",
    ],
)

TRACER = [
    "accelerate",
    "deepspeed",
    "programs",
    "queries",
    "submissions",
    "tracer",
]

lockstep_library(
    name = "tracer",
    srcs = ["internal/%s.cc" % name for name in TRACER] + ["internal/tracer_launchers.cc"],
    hdrs = ["internal/%s.h" % name for name in TRACER],
    hot = False,
    torch = False,
    visibility = ["//visibility:private"],
    deps = [
        ":invisible",
        ":schedulers",
        ":torchrun",
        "//job_files/internal/shell",
        "//third_party:yaml",
    ],
)

READER = [
    "batch_script",
    "env_rendezvous",
    "placeholders",
    "pod_job",
    "training",
]

lockstep_library(
    name = "job_file",
    srcs = ["internal/%s.cc" % name for name in READER] + ["job_file.cc"],
    hdrs = ["internal/%s.h" % name for name in READER] + ["job_file.h"],
    hot = False,
    torch = False,
    deps = [
        ":invisible",
        ":json_escapes",
        ":kubeflow",
        ":launch",
        ":tracer",
    ],
)

lockstep_library(
    name = "invisible",
    srcs = ["internal/invisible.cc"],
    hdrs = ["internal/invisible.h"],
    torch = False,
    visibility = ["//scenarios:__pkg__"],
    deps = ["//framework:text"],
)

lockstep_library(
    name = "json_escapes",
    srcs = ["internal/json_escapes.cc"],
    hdrs = ["internal/json_escapes.h"],
    torch = False,
    visibility = ["//scenarios:__pkg__"],
    deps = ["//framework:text"],
)

lockstep_library(
    name = "replaced",
    testonly = True,
    hdrs = ["internal/replaced.h"],
    torch = False,
    visibility = ["//mocks/launchers:__pkg__"],
)

lockstep_library(
    name = "samples",
    testonly = True,
    hdrs = ["internal/samples.h"],
    torch = False,
    visibility = ["//visibility:private"],
    deps = [
        ":job_file",
        "//third_party:gtest",
    ],
)

filegroup(
    name = "testdata",
    testonly = True,
    srcs = glob(["testdata/**"]),
    visibility = [
        "//mocks/launchers:__pkg__",
        "//tools:__pkg__",
    ],
)

lockstep_test(
    name = "job_files_test",
    srcs = [
        "job_file_test.cc",
        "launchers_test.cc",
        "undecided_test.cc",
        "visible_devices_test.cc",
    ],
    data = [":testdata"],
    torch = False,
    deps = [
        ":job_file",
        ":replaced",
        ":samples",
        ":visible_devices",
        "//framework/plan:resolve",
        "//mocks/launchers:fake_machine",
        "//mocks/launchers:launcher",
    ],
)
