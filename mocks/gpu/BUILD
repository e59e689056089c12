load("//tools/build:defs.bzl", "lockstep_binary", "lockstep_library", "lockstep_test")

lockstep_library(
    name = "gpu",
    srcs = ["virtual_gpus.cc"],
    hdrs = ["virtual_gpus.h"],
    visibility = ["//visibility:public"],
    deps = [
        "//framework:errors",
        "//mocks/gpu/internal:backend",
        "//mocks/gpu/internal:state",
    ],
    alwayslink = True,
)

lockstep_library(
    name = "visible_devices",
    hdrs = ["visible_devices.h"],
    torch = False,
    visibility = ["//visibility:public"],
    deps = ["//job_files:visible_devices"],
)

lockstep_test(
    name = "virtual_gpus_test",
    srcs = [
        "caching_allocator_test.cc",
        "virtual_gpus_test.cc",
    ],
    deps = [
        ":gpu",
        "//framework:errors",
        "//mocks/gpu/internal:fixture",
    ],
)

[
    lockstep_test(
        name = name,
        deps = ["//mocks/gpu/internal:fixture"],
    )
    for name in [
        "attention_test",
        "every_operator_test",
        "models_test",
        "operators_test",
        "random_programs_test",
    ]
]

lockstep_test(
    name = "reducer_test",
    deps = [
        "//framework/strategies:plain_reducer",
        "//mocks/gpu/internal:fixture",
    ],
)

lockstep_binary(
    name = "overhead_benchmark",
    srcs = ["overhead_benchmark.cc"],
    deps = [
        ":gpu",
        "//third_party:benchmark",
    ],
)
