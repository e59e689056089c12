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
