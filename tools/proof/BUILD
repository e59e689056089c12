load("//tools/build:defs.bzl", "lockstep_binary")

lockstep_binary(
    name = "observe",
    srcs = ["observe_main.cc"],
    hot = False,
    deps = [
        "//framework/precision",
        "//mocks/gpu",
    ],
)

lockstep_binary(
    name = "timing",
    srcs = ["timing_main.cc"],
    deps = ["//tools/benchmarks:jobs"],
)

# buildifier: disable=native-sh-test
sh_test(
    name = "proof_test",
    size = "small",
    srcs = ["proof_test.py"],
    data = glob(["*.py"]) + [
        ":observe",
        "//testing:gpu_mode_test",
    ],
    env = {
        "PATH": "$(lockstep_environment)/bin:/usr/bin:/bin",
        "PYTHONDONTWRITEBYTECODE": "1",
    },
)
