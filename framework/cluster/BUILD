load("//tools/build:defs.bzl", "lockstep_library", "lockstep_test")

package(default_visibility = ["//visibility:public"])

lockstep_library(
    name = "host_list",
    srcs = ["host_list.cc"],
    hdrs = ["host_list.h"],
    torch = False,
    deps = [
        "//framework:errors",
        "//framework:text",
    ],
)

lockstep_library(
    name = "variables",
    srcs = ["internal/variables.cc"],
    hdrs = ["internal/variables.h"],
    torch = False,
    visibility = ["//framework/plan:__pkg__"],
    deps = [
        "//framework:errors",
        "//framework:text",
        "//framework/host:machine",
    ],
)

lockstep_library(
    name = "cluster",
    srcs = [
        "cluster_environment.cc",
        "deepspeed.cc",
        "kubeflow.cc",
        "local.cc",
        "lsf.cc",
        "mpi.cc",
        "slurm.cc",
        "torchrun.cc",
    ],
    hdrs = [
        "cluster_environment.h",
        "environments.h",
    ],
    torch = False,
    deps = [
        ":host_list",
        ":variables",
        "//framework:text",
        "//framework/host:machine",
    ],
)

lockstep_test(
    name = "cluster_test",
    srcs = [
        "environments_test.cc",
        "host_list_test.cc",
    ],
    torch = False,
    deps = [
        ":cluster",
        ":host_list",
        "//mocks/launchers:fake_machine",
    ],
)
