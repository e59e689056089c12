load("//tools/build:defs.bzl", "lockstep_library")

lockstep_library(
    name = "state",
    srcs = [
        "internal/archive.cc",
        "internal/checksum.cc",
        "internal/deferred.cc",
        "part.cc",
        "pickle.cc",
        "state.cc",
    ],
    hdrs = [
        "internal/archive.h",
        "internal/checksum.h",
        "internal/deferred.h",
        "part.h",
        "pickle.h",
        "state.h",
    ],
    visibility = ["//visibility:public"],
    deps = ["//framework:errors"],
)
