load("//tools/build:defs.bzl", "lockstep_binary", "lockstep_library")

lockstep_library(
    name = "fuzzer",
    srcs = ["fuzzer.cc"],
    hdrs = ["fuzzer.h"],
    linkopts = ["-fsanitize=fuzzer"],
    torch = False,
    deps = ["//framework:errors"],
    alwayslink = True,
)

[
    lockstep_binary(
        name = name,
        srcs = [name + ".cc"],
        torch = False,
        deps = [":fuzzer"] + deps,
    )
    for name, deps in {
        "device_lists": [
            "//framework/devices",
            "//mocks/gpu:visible_devices",
        ],
        "host_lists": ["//framework/cluster:host_list"],
        "job_files": ["//job_files:job_file"],
        "quantities": ["//scenarios:format"],
    }.items()
]

[
    lockstep_binary(
        name = name,
        srcs = [name + ".cc"],
        deps = [
            ":fuzzer",
            ":memory_files",
        ],
    )
    for name in [
        "safetensors_files",
        "shard_indexes",
        "torch_files",
    ]
]

lockstep_library(
    name = "memory_files",
    srcs = ["memory_files.cc"],
    hdrs = ["memory_files.h"],
    deps = [
        ":fuzzer",
        "//framework/checkpoint:formats",
    ],
)
