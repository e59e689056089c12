load("//tools/build:defs.bzl", "lockstep_library")

package(default_visibility = [
    "//:scenarios_and_above",
    "//python:__subpackages__",
])

lockstep_library(
    name = "process_tree",
    srcs = ["internal/process_tree.cc"],
    hdrs = ["internal/process_tree.h"],
    hot = False,
    torch = False,
    deps = ["//framework:text"],
)

lockstep_library(
    name = "shared",
    srcs = [
        "internal/door.cc",
        "internal/faults.cc",
        "internal/ledger.cc",
    ],
    hdrs = [
        "internal/door.h",
        "internal/faults.h",
        "internal/ledger.h",
    ],
    hot = False,
    torch = False,
    deps = [
        "//framework:errors",
        "//framework/host:child_process",
        "//mocks/launchers:launch",
        "//mocks/report:finding",
    ],
)

# What runs in a process of the command.
lockstep_library(
    name = "guest",
    srcs = [
        "internal/guest.cc",
        "internal/guest_backend.cc",
        "internal/relay.cc",
        "internal/uplink.cc",
    ],
    hdrs = [
        "internal/guest.h",
        "internal/guest_backend.h",
        "internal/interpreter.h",
        "internal/messages.h",
        "internal/relay.h",
        "internal/uplink.h",
    ],
    hot = False,
    deps = [
        ":shared",
        "//mocks/process:supervised",
    ],
)

lockstep_library(
    name = "compiled_program",
    srcs = ["internal/compiled_program.cc"],
    hot = False,
    deps = [
        ":guest",
        "//framework:version",
    ],
    alwayslink = True,
)

exports_files(["internal/preload.cc"])

lockstep_library(
    name = "supervisor",
    srcs = [
        "internal/guest_stand_in.cc",
        "internal/guests.cc",
        "internal/run_command.cc",
        "internal/watched_attempt.cc",
    ],
    hdrs = [
        "internal/connection.h",
        "internal/guest_stand_in.h",
        "internal/guests.h",
        "internal/messages.h",
        "internal/run_command.h",
        "internal/stores.h",
        "internal/watched_attempt.h",
    ],
    hot = False,
    deps = [
        ":process_tree",
        ":shared",
        "//mocks/process:supervised",
        "//mocks/sim",
    ],
)
