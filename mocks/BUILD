load("//tools/build:defs.bzl", "lockstep_library")

lockstep_library(
    name = "mocks",
    testonly = True,
    srcs = [
        "mock_backend.cc",
        "mock_host.cc",
    ],
    hdrs = [
        "fakes.h",
        "mock_backend.h",
        "mock_host.h",
    ],
    optimize = False,
    visibility = ["//visibility:public"],
    deps = [
        "//framework/host",
        "//mocks/internal/rank:calls",
        "//third_party:gtest",
    ],
)
