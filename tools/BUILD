load("@rules_cc//cc:defs.bzl", "cc_binary")
load("//tools/build:defs.bzl", "lockstep_binary", "lockstep_library", "lockstep_test")

lockstep_library(
    name = "terminal",
    srcs = ["terminal.cc"],
    hdrs = ["terminal.h"],
    hot = False,
    torch = False,
    deps = [
        "//framework:errors",
        "//framework/host:child_process",
        "//mocks/guests:process_tree",
        "//testing:scratch_folder",
    ],
)

lockstep_test(
    name = "terminal_test",
    torch = False,
    deps = [":terminal"],
)

lockstep_library(
    name = "run_command",
    srcs = ["run_command.cc"],
    hdrs = ["run_command.h"],
    hot = False,
    deps = [
        ":local_launch",
        ":terminal",
        "//scenarios",
        "//scenarios:pictures",
    ],
)

lockstep_library(
    name = "explore_command",
    srcs = ["explore_command.cc"],
    hdrs = ["explore_command.h"],
    hot = False,
    deps = [
        ":run_command",
        "//framework:text",
        "//scenarios:explore",
    ],
)

lockstep_library(
    name = "estimate_command",
    srcs = ["estimate_command.cc"],
    hdrs = ["estimate_command.h"],
    hot = False,
    deps = [
        ":run_command",
        "//scenarios:estimate",
    ],
)

lockstep_test(
    name = "estimate_command_test",
    size = "medium",
    deps = [
        ":estimate_command",
        "//tools/calibration:published",
    ],
)

lockstep_library(
    name = "local_launch",
    srcs = ["local_launch.cc"],
    hdrs = ["local_launch.h"],
    hot = False,
    visibility = ["//framework/host:__pkg__"],
    deps = [
        "//framework/host:child_process",
        "//mocks/report:text",
        "//testing:run",
        "//testing:scratch_folder",
    ],
)

lockstep_library(
    name = "check_command",
    srcs = [
        "check_command.cc",
        "check_trial.cc",
    ],
    hdrs = [
        "check_command.h",
        "check_trial.h",
    ],
    hot = False,
    deps = [
        ":run_command",
        "//framework",
        "//framework:text",
        "//job_files:job_file",
        "//mocks/sim",
        "//scenarios",
        "//testing:refused",
        "//testing:scratch_folder",
    ],
)

lockstep_library(
    name = "explain_command",
    srcs = ["explain_command.cc"],
    hdrs = ["explain_command.h"],
    hot = False,
    deps = [
        ":run_command",
        "//mocks/flight_recorder:explain",
        "//scenarios:pictures",
    ],
)

lockstep_test(
    name = "explain_command_test",
    data = ["//mocks/flight_recorder:testdata"],
    deps = [
        ":explain_command",
        "//framework/host:file_system",
        "//testing:scratch_folder",
    ],
)

lockstep_library(
    name = "weights_commands",
    srcs = [
        "export_command.cc",
        "inspect_command.cc",
    ],
    hdrs = ["weights_commands.h"],
    hot = False,
    deps = [
        ":run_command",
        "//framework/checkpoint",
        "//scenarios:format",
    ],
)

lockstep_library(
    name = "capture_command",
    srcs = ["capture_command.cc"],
    hdrs = ["capture_command.h"],
    hot = False,
    deps = [
        "//framework:text",
        "//framework/cluster",
        "//framework/host",
        "//mocks/gpu:visible_devices",
        "//mocks/launchers:launch",
        "//third_party:yaml",
    ],
)

lockstep_test(
    name = "launch_commands_test",
    srcs = [
        "capture_command_test.cc",
        "check_command_test.cc",
        "local_launch_test.cc",
    ],
    data = [
        "//examples:classifier",
        "//job_files:testdata",
    ],
    deps = [
        ":capture_command",
        ":check_command",
        "//mocks/launchers:fake_machine",
        "//testing:matchers",
        "//testing/reference",
    ],
)

lockstep_library(
    name = "simulate_command",
    srcs = ["simulate_command.cc"],
    hdrs = ["simulate_command.h"],
    hot = False,
    deps = [
        ":run_command",
        "//scenarios:simulate",
    ],
)

# What `lockstep simulate` loads into the processes of its command.
cc_binary(
    name = "liblockstep_guest.so",
    linkopts = ["-Wl,-z,defs"],
    linkshared = True,
    deps = [
        "//mocks/guests:compiled_program",
        "//python/native",
    ],
)

cc_binary(
    name = "liblockstep_preload.so",
    srcs = ["//mocks/guests:internal/preload.cc"],
    linkopts = [
        "-Wl,--as-needed",
        "-ldl",
    ],
    linkshared = True,
)

lockstep_binary(
    name = "lockstep",
    srcs = ["main.cc"],
    data = [
        ":liblockstep_guest.so",
        ":liblockstep_preload.so",
    ],
    hot = False,
    torch = False,
    visibility = ["//visibility:public"],
    deps = [
        ":capture_command",
        ":check_command",
        ":estimate_command",
        ":explain_command",
        ":explore_command",
        ":run_command",
        ":simulate_command",
        ":weights_commands",
        "//framework:version",
    ],
)

lockstep_binary(
    name = "framework_program",
    testonly = True,
    srcs = ["testdata/framework_program.cc"],
    hot = False,
    deps = ["//framework"],
)

lockstep_binary(
    name = "libtorch_program",
    testonly = True,
    srcs = ["testdata/libtorch_program.cc"],
    hot = False,
)

lockstep_test(
    name = "simulate_command_test",
    size = "medium",
    data = [
        ":framework_program",
        ":libtorch_program",
        ":lockstep",
    ],
    torch = False,
    deps = [
        "//framework/host:child_process",
        "//testing:scratch_folder",
    ],
)
