load("@rules_cc//cc:defs.bzl", "cc_library")
load("//tools/build:defs.bzl", "OPTIMIZE", "lockstep_binary", "lockstep_library", "lockstep_test", "precompiled")

package(default_visibility = ["//visibility:public"])

lockstep_library(
    name = "machine",
    hdrs = [
        "machine.h",
        "variables.h",
        "warning.h",
    ],
    torch = False,
)

lockstep_library(
    name = "shared_gpu",
    hdrs = ["internal/shared_gpu.h"],
    torch = False,
    visibility = ["//:__subpackages__"],
    deps = [
        "//framework:require",
        "//framework:text",
    ],
)

lockstep_library(
    name = "file_system",
    srcs = ["file_system.cc"],
    hdrs = [
        "file_system.h",
        "internal/descriptor.h",
    ],
    torch = False,
    deps = [
        "//framework:errors",
        "//framework:overrides",
    ],
)

lockstep_library(
    name = "thrown",
    srcs = ["internal/thrown.cc"],
    hdrs = ["internal/thrown.h"],
    visibility = ["//:__subpackages__"],
    deps = ["//framework:errors"],
)

lockstep_library(
    name = "child_process",
    srcs = ["internal/child_process.cc"],
    hdrs = [
        "internal/child_process.h",
        "internal/wire.h",
    ],
    torch = False,
    visibility = ["//:__subpackages__"],
    deps = [
        ":file_system",
        ":machine",
    ],
)

cc_library(
    name = "gloo_declarations",
    hdrs = glob(["internal/gloo_declarations/**/*.h"]),
    includes = ["internal/gloo_declarations"],
    visibility = ["//visibility:private"],
)

# Not through lockstep_library: the precompiled headers are those of CPU LibTorch.
cc_library(
    name = "nccl",
    srcs = ["internal/nccl.cc"],
    hdrs = [
        "internal/gloo.h",
        "internal/nccl.h",
    ],
    copts = OPTIMIZE + select({
        "//third_party:cuda": [
            "-DUSE_C10D_NCCL",
            "-MMD",  # Or Bazel would want the installed headers declared.
            "-Wno-unused-command-line-argument",
            "-idirafter$(lockstep_cuda)/include",
            "-idirafter$(lockstep_cuda)/targets/x86_64-linux/include",
        ],
        "//conditions:default": precompiled().copts,
    }),
    implementation_deps = precompiled().deps,
    include_prefix = "lockstep",
    strip_include_prefix = "/",
    visibility = ["//visibility:private"],
    deps = [
        "//framework:errors",
        "//third_party:torch",
    ],
)

lockstep_library(
    name = "host",
    srcs = [
        "host.cc",
        "internal/call_log.cc",
        "internal/copies.cc",
        "internal/flight_recorder.cc",
        "internal/gloo.cc",
        "internal/group_options.cc",
        "internal/network.cc",
        "internal/spawned_calls.cc",
        "internal/timeout_reporter.cc",
        "internal/watched_group.cc",
        "process_group.cc",
    ],
    hdrs = [
        "forwarding_host.h",
        "host.h",
        "internal/call_log.h",
        "internal/copies.h",
        "internal/flight_recorder.h",
        "internal/group_options.h",
        "internal/host_plugin.h",
        "internal/network.h",
        "internal/single_backend_group.h",
        "internal/spawn_messages.h",
        "internal/spawned_calls.h",
        "internal/timeout_reporter.h",
        "internal/watched_group.h",
        "notes.h",
        "observer.h",
        "process_group.h",
        "spawn.h",
    ],
    deps = [
        ":child_process",
        ":file_system",
        ":gloo_declarations",
        ":machine",
        ":nccl",
        ":shared_gpu",
        ":thrown",
        "//framework:digest",
        "//framework:inherited",
        "//framework:text",
        "//framework:version",
        "//framework/collectives:label",
    ],
)

lockstep_binary(
    name = "mishaps",
    testonly = True,
    srcs = ["internal/mishaps_main.cc"],
    visibility = ["//visibility:private"],
    deps = ["//framework"],
)

lockstep_test(
    name = "host_test",
    size = "medium",
    data = [":mishaps"],
    torch = False,
    deps = ["//tools:local_launch"],
)

lockstep_test(
    name = "real_job_test",
    size = "medium",
    srcs = [
        "real_job_test.cc",
        "watched_group_test.cc",
    ],
    data = [
        ":mishaps",
        "//examples:classifier",
    ],
    tags = ["gpu_tests"],
    deps = [
        ":host",
        "//testing:support",
    ],
)

lockstep_test(
    name = "child_process_test",
    torch = False,
    deps = [":child_process"],
)

lockstep_test(
    name = "thrown_test",
    deps = [":thrown"],
)
