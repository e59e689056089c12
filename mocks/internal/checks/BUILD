load("//tools/build:defs.bzl", "lockstep_library", "lockstep_test")

package(default_visibility = ["//mocks:__subpackages__"])

lockstep_library(
    name = "checks",
    srcs = glob(["*_check.cc"]),
    hdrs = glob(["*_check.h"]) + [
        "checks.h",
        "observation.h",
    ],
    torch = False,
    deps = [
        "//framework:digest",
        "//framework/host:machine",
        "//mocks/report:finding",
        "//mocks/report:text",
    ],
)

lockstep_library(
    name = "probe",
    srcs = [
        "generator_states.cc",
        "loop_watch.cc",
        "parameter_layout.cc",
        "probe.cc",
        "tensor_digest.cc",
        "update_watch.cc",
    ],
    hdrs = [
        "generator_states.h",
        "loop_watch.h",
        "parameter_layout.h",
        "probe.h",
        "tensor_digest.h",
        "update_watch.h",
    ],
    deps = [
        ":checks",
        "//framework:errors",
        "//framework/strategies",
        "//mocks/gpu",
        "//mocks/gpu/internal:state",
    ],
)

lockstep_test(
    name = "checks_test",
    size = "medium",
    srcs = glob(["*_test.cc"]),
    deps = [
        "//framework/strategies:plain_reducer",
        "//testing:support",
    ],
)
