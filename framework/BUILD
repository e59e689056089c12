load("//tools/build:defs.bzl", "lockstep_library")

package(default_visibility = ["//visibility:public"])

lockstep_library(
    name = "errors",
    hdrs = ["errors.h"],
    torch = False,
)

lockstep_library(
    name = "version",
    hdrs = ["version.h"],
    torch = False,
)

lockstep_library(
    name = "digest",
    hdrs = ["internal/digest.h"],
    torch = False,
    visibility = ["//:__subpackages__"],
)

lockstep_library(
    name = "inherited",
    srcs = ["internal/inherited.cc"],
    hdrs = ["internal/inherited.h"],
    visibility = ["//:__subpackages__"],
)

lockstep_library(
    name = "overrides",
    hdrs = ["internal/overrides.h"],
    torch = False,
    visibility = ["//:__subpackages__"],
)

lockstep_library(
    name = "shared_memory",
    srcs = ["internal/shared_memory.cc"],
    hdrs = ["internal/shared_memory.h"],
    visibility = ["//:__subpackages__"],
    deps = [":errors"],
)

lockstep_library(
    name = "operator_inputs",
    srcs = ["internal/operator_inputs.cc"],
    hdrs = ["internal/operator_inputs.h"],
    visibility = ["//:__subpackages__"],
)

lockstep_library(
    name = "require",
    hdrs = ["internal/require.h"],
    torch = False,
    visibility = ["//:__subpackages__"],
    deps = [":errors"],
)

lockstep_library(
    name = "text",
    srcs = ["internal/text.cc"],
    hdrs = ["internal/text.h"],
    torch = False,
    visibility = ["//:__subpackages__"],
)

# What a training program links.
lockstep_library(
    name = "framework",
    hdrs = ["lockstep.h"],
    deps = [
        ":version",
        "//framework/metrics",
        "//framework/trainer",
    ],
)
