load("//tools/build:defs.bzl", "lockstep_library", "lockstep_test")

package(default_visibility = ["//visibility:public"])

lockstep_library(
    name = "launch",
    hdrs = ["launch.h"],
    torch = False,
    deps = ["//job_files:launch"],
)

lockstep_library(
    name = "job_file",
    hdrs = ["job_file.h"],
    torch = False,
    deps = ["//job_files:job_file"],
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
    name = "launcher",
    srcs = ["launcher.cc"],
    hdrs = ["launcher.h"],
    hot = False,
    torch = False,
    deps = [
        ":job_file",
        ":launch",
        "//job_files:kubeflow",
        "//job_files:mpirun",
        "//job_files:schedulers",
        "//job_files:slurm",
        "//job_files:torchrun",
        "//job_files/internal/shell",
    ],
)

lockstep_test(
    name = "launchers_test",
    srcs = [
        "launcher_test.cc",
        "recordings_test.cc",
    ],
    data = ["//job_files:testdata"],
    torch = False,
    deps = [
        ":fake_machine",
        ":job_file",
        ":launcher",
        "//framework/plan:resolve",
        "//job_files:replaced",
        "//mocks/gpu:visible_devices",
        "//testing/reference",
    ],
)
