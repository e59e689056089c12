load("//tools/build:defs.bzl", "lockstep_library", "lockstep_test")

lockstep_library(
    name = "data",
    srcs = [
        "batch.cc",
        "data_loader.cc",
        "dataset.cc",
        "sampler.cc",
        "seed.cc",
    ],
    hdrs = [
        "batch.h",
        "data_loader.h",
        "dataset.h",
        "internal/global_seed.h",
        "sampler.h",
        "seed.h",
        "torch_dataset.h",
    ],
    visibility = ["//visibility:public"],
    deps = [
        "//framework:errors",
        "//framework/host",
    ],
)

lockstep_test(
    name = "data_test",
    size = "medium",
    srcs = glob(["*_test.cc"]),
    deps = [
        ":data",
        "//testing/reference",
    ],
)
