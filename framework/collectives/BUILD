load("//tools/build:defs.bzl", "lockstep_library", "lockstep_test")

package(default_visibility = ["//visibility:public"])

lockstep_library(
    name = "label",
    srcs = ["label.cc"],
    hdrs = ["label.h"],
    torch = False,
)

lockstep_library(
    name = "collectives",
    srcs = [
        "communicator.cc",
        "internal/agreement.cc",
    ],
    hdrs = [
        "communicator.h",
        "internal/agreement.h",
    ],
    deps = [
        ":label",
        "//framework:digest",
        "//framework/state",
    ],
)

lockstep_library(
    name = "uneven",
    srcs = ["uneven.cc"],
    hdrs = ["uneven.h"],
    deps = [":collectives"],
)

lockstep_test(
    name = "uneven_test",
    deps = [
        ":uneven",
        "//testing:matchers",
        "//testing:pool",
        "//testing:run",
    ],
)
