load("//tools/build:defs.bzl", "lockstep_library")

lockstep_library(
    name = "plain_data",
    srcs = [
        "internal/plain_data.cc",
        "internal/unpickle.cc",
    ],
    hdrs = ["internal/plain_data.h"],
    torch = False,
    visibility = ["//:__subpackages__"],
    deps = [
        "//framework:errors",
        "//framework:text",
    ],
)

lockstep_library(
    name = "state",
    srcs = [
        "internal/archive.cc",
        "internal/checksum.cc",
        "internal/deferred.cc",
        "internal/zip.cc",
        "part.cc",
        "pickle.cc",
        "state.cc",
    ],
    hdrs = [
        "internal/archive.h",
        "internal/checksum.h",
        "internal/deferred.h",
        "internal/zip.h",
        "part.h",
        "pickle.h",
        "state.h",
    ],
    visibility = ["//visibility:public"],
    deps = [
        ":plain_data",
        "//framework:errors",
    ],
)
