load("//tools/build:defs.bzl", "lockstep_library")

package(default_visibility = ["//visibility:public"])

lockstep_library(
    name = "errors",
    hdrs = ["errors.h"],
    torch = False,
)

lockstep_library(
    name = "digest",
    hdrs = ["internal/digest.h"],
    torch = False,
    visibility = ["//:__subpackages__"],
)

lockstep_library(
    name = "require",
    hdrs = ["internal/require.h"],
    torch = False,
    visibility = ["//:__subpackages__"],
    deps = [":errors"],
)

# What a training program links.
lockstep_library(
    name = "framework",
    hdrs = ["lockstep.h"],
    deps = [
        "//framework/metrics",
        "//framework/trainer",
    ],
)
