load("//tools/build:defs.bzl", "lockstep_library", "lockstep_test")

package(default_visibility = ["//visibility:public"])

lockstep_library(
    name = "formats",
    srcs = [
        "internal/folder.cc",
        "internal/open_saved.cc",
        "internal/safetensors.cc",
        "internal/saved.cc",
        "internal/shard_index.cc",
        "internal/stored_tensor.cc",
        "internal/torch_file.cc",
        "internal/weights_source.cc",
    ],
    hdrs = [
        "internal/folder.h",
        "internal/safetensors.h",
        "internal/saved.h",
        "internal/shard_index.h",
        "internal/stored_tensor.h",
        "internal/torch_file.h",
        "internal/weights_source.h",
    ],
    hot = False,
    visibility = ["//:__subpackages__"],
    deps = [
        "//framework:digest",
        "//framework:text",
        "//framework/host",
        "//framework/state",
    ],
)

lockstep_library(
    name = "checkpoint",
    srcs = [
        "internal/export.cc",
        "internal/fit.cc",
        "internal/generators.cc",
        "internal/shard_writer.cc",
        "internal/together.cc",
        "internal/writer.cc",
        "weights.cc",
    ],
    hdrs = [
        "checkpoint_options.h",
        "internal/fit.h",
        "internal/generators.h",
        "internal/shard_writer.h",
        "internal/together.h",
        "internal/writer.h",
        "weights.h",
    ],
    hot = False,
    deps = [
        ":formats",
        "//framework:overrides",
        "//framework:require",
        "//framework:shared_memory",
        "//framework/collectives",
        "//framework/layers",
        "//framework/module",
    ],
)

lockstep_library(
    name = "placed",
    srcs = ["internal/placed.cc"],
    hdrs = ["internal/placed.h"],
    hot = False,
    visibility = ["//:__subpackages__"],
    deps = [
        ":checkpoint",
        "//framework/strategies",
    ],
)

lockstep_test(
    name = "checkpoint_test",
    size = "medium",
    srcs = glob(["*_test.cc"]),
    deps = [
        ":placed",
        "//framework/checkpoint/samples",
        "//testing:support",
    ],
)
