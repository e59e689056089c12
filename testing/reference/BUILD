load("//tools/build:defs.bzl", "lockstep_library")

# Values recorded from PyTorch, Lightning, torchmetrics and real launchers. Each file describes its
# own layout. generate.py writes all but the launcher recordings, and llama/ has its own.
lockstep_library(
    name = "reference",
    testonly = True,
    hdrs = ["reference.h"],
    data = glob([
        "*.json",
        "llama/*",
    ]),
    torch = False,
    visibility = ["//:__subpackages__"],
)
