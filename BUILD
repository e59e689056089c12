exports_files([".clang-tidy"])

filegroup(
    name = "manual",
    srcs = glob(["docs/*.md"]) + ["README.md"],
    visibility = ["//examples:__pkg__"],
)

# Dependencies point one way: tools -> scenarios -> testing -> mocks -> framework. A package gives
# its targets the visibility of its layer.

package_group(
    name = "scenarios_and_above",
    packages = [
        "//examples/...",
        "//scenarios/...",
        "//tools/...",
    ],
)

package_group(
    name = "testing_and_above",
    includes = [":scenarios_and_above"],
    packages = ["//testing/..."],
)
