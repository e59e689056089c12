load("//tools/build:defs.bzl", "lockstep_library", "lockstep_test")

package(default_visibility = ["//visibility:public"])

lockstep_library(
    name = "label",
    srcs = ["label.cc"],
    hdrs = ["label.h"],
    torch = False,
    deps = ["//framework:inherited"],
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

# A program of its own: once autograd has started threads, it refuses to run in a fork.
lockstep_test(
    name = "label_test",
    deps = ["//testing:support"],
)
