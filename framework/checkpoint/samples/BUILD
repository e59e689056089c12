load("//tools/build:defs.bzl", "lockstep_library")

# A checkpoint of each format version, which every later release must resume.
lockstep_library(
    name = "samples",
    hdrs = ["job.h"],
    data = glob(["*.ckpt"]),
    visibility = ["//:__subpackages__"],
    deps = [
        "//framework",
        "//testing:toys",
    ],
)
