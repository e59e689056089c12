load("//tools/build:defs.bzl", "lockstep_library", "lockstep_test")

package(default_visibility = ["//visibility:public"])

lockstep_library(
    name = "devices",
    srcs = ["internal/selection.cc"],
    hdrs = [
        "devices.h",
        "internal/selection.h",
    ],
    torch = False,
    deps = [
        "//framework:errors",
        "//framework:text",
    ],
)

lockstep_test(
    name = "devices_test",
    torch = False,
    deps = [":devices"],
)
