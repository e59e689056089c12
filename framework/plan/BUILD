load("//tools/build:defs.bzl", "lockstep_library", "lockstep_test")

package(default_visibility = ["//visibility:public"])

lockstep_library(
    name = "plan",
    hdrs = ["plan.h"],
    torch = False,
    deps = ["//framework/host:machine"],
)

lockstep_library(
    name = "resolve",
    srcs = [
        "internal/layout.cc",
        "internal/names.cc",
        "resolve.cc",
    ],
    hdrs = [
        "internal/layout.h",
        "internal/names.h",
        "resolve.h",
    ],
    torch = False,
    deps = [
        ":plan",
        "//framework:errors",
        "//framework:text",
        "//framework/cluster",
        "//framework/cluster:variables",
        "//framework/devices",
        "//framework/host:shared_gpu",
    ],
)

lockstep_test(
    name = "resolve_test",
    srcs = [
        "lightning_parity_test.cc",
        "resolve_test.cc",
    ],
    torch = False,
    deps = [
        ":resolve",
        "//mocks/launchers:fake_machine",
        "//testing/reference",
    ],
)
