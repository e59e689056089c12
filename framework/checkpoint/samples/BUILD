load("//tools/build:defs.bzl", "lockstep_library")

# A checkpoint of each format version, which every later release must resume, and files that
# Python has saved.
lockstep_library(
    name = "samples",
    hdrs = ["job.h"],
    data = glob([
        "*.ckpt",
        "*.ckpt/*",
        "python/*",
    ]),
    visibility = ["//:__subpackages__"],
    deps = [
        "//framework",
        "//testing:toys",
    ],
)
