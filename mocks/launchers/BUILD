load("//tools/build:defs.bzl", "lockstep_library", "lockstep_test")

package(default_visibility = ["//visibility:public"])

lockstep_library(
    name = "launch",
    hdrs = ["launch.h"],
    torch = False,
    deps = ["//framework/host:machine"],
)

lockstep_library(
    name = "fake_machine",
    hdrs = ["fake_machine.h"],
    torch = False,
    deps = [
        "//framework:errors",
        "//framework/host:machine",
    ],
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
    visibility = [":__subpackages__"],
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
    visibility = ["//visibility:private"],
    deps = [
        ":options",
        "//framework/cluster:host_list",
    ],
)

lockstep_library(
    name = "torchrun",
    srcs = ["internal/torchrun.cc"],
    hdrs = [
        "internal/process.h",
        "internal/torchrun.h",
    ],
    hot = False,
    torch = False,
    visibility = ["//visibility:private"],
    deps = [
        ":options",
        "//mocks/gpu:visible_devices",
    ],
)

lockstep_library(
    name = "mpirun",
    srcs = ["internal/mpirun.cc"],
    hdrs = ["internal/mpirun.h"],
    hot = False,
    torch = False,
    visibility = ["//visibility:private"],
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
    ],
    hot = False,
    torch = False,
    visibility = ["//visibility:private"],
    deps = [
        ":slurm",
        "//third_party:yaml",
    ],
)

lockstep_library(
    name = "tracer",
    srcs = [
        "internal/programs.cc",
        "internal/tracer.cc",
    ],
    hdrs = [
        "internal/programs.h",
        "internal/tracer.h",
    ],
    hot = False,
    torch = False,
    visibility = ["//visibility:private"],
    deps = [
        ":invisible",
        ":mpirun",
        ":slurm",
        ":torchrun",
        "//mocks/launchers/internal/shell",
    ],
)

lockstep_library(
    name = "job_file",
    srcs = ["job_file.cc"],
    hdrs = ["job_file.h"],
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
    name = "launcher",
    srcs = ["launcher.cc"],
    hdrs = ["launcher.h"],
    hot = False,
    torch = False,
    deps = [
        ":job_file",
        ":kubeflow",
        ":launch",
        ":mpirun",
        ":slurm",
        ":torchrun",
        "//mocks/launchers/internal/shell",
    ],
)

lockstep_library(
    name = "replaced",
    testonly = True,
    hdrs = ["internal/replaced.h"],
    torch = False,
    visibility = ["//visibility:private"],
)

lockstep_test(
    name = "launchers_test",
    srcs = [
        "job_file_test.cc",
        "launcher_test.cc",
        "recordings_test.cc",
    ],
    data = [":testdata"],
    torch = False,
    deps = [
        ":fake_machine",
        ":job_file",
        ":launcher",
        ":replaced",
        "//framework/plan:resolve",
        "//mocks/gpu:visible_devices",
        "//testing/reference",
    ],
)

filegroup(
    name = "testdata",
    testonly = True,
    srcs = glob(["testdata/*"]),
    visibility = ["//tools:__pkg__"],
)
