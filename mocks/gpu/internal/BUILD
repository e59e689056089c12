load("//tools/build:defs.bzl", "lockstep_library")

package(default_visibility = ["//mocks/gpu:__pkg__"])

lockstep_library(
    name = "state",
    srcs = [
        "block_cache.cc",
        "charges.cc",
        "futures.cc",
        "generator.cc",
        "host_watch.cc",
        "memory.cc",
        "order.cc",
        "process.cc",
        "races.cc",
        "region.cc",
    ],
    hdrs = [
        "block_cache.h",
        "dry_run.h",
        "futures.h",
        "generator.h",
        "host_watch.h",
        "memory.h",
        "order.h",
        "plain_copy.h",
        "process.h",
        "races.h",
        "region.h",
        "replace_tensors.h",
    ],
    visibility = ["//mocks:__subpackages__"],
    deps = [
        "//framework:digest",
        "//framework:operator_inputs",
        "//job_files:launch",
        "//mocks/gpu:visible_devices",
        "//mocks/internal:shared_array",
    ],
)

lockstep_library(
    name = "backend",
    srcs = [
        "attention.cc",
        "batch_norm_steps.cc",
        "copy_kernel.cc",
        "cpu_call.cc",
        "cpu_fallback.cc",
        "cuda_only_kernels.cc",
        "cuda_rules.cc",
        "runtime.cc",
        "storage_kernels.cc",
    ],
    hdrs = [
        "cpu_call.h",
        "cuda_rules.h",
        "registration.h",
    ],
    visibility = ["//mocks:__subpackages__"],
    deps = [":state"],
)

lockstep_library(
    name = "fixture",
    testonly = True,
    hdrs = [
        "fixture.h",
        "made_up_calls.h",
    ],
    visibility = ["//mocks:__subpackages__"],
    deps = [
        "//mocks/gpu",
        "//third_party:gtest",
    ],
)
