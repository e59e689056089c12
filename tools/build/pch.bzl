"""Precompiles installed headers. Parsing LibTorch's costs 20 s per source file otherwise."""

load(":compile.bzl", "compile_command")

def _precompiled_header_impl(ctx):
    output = ctx.actions.declare_file(ctx.label.name + ".pch")

    # A precompiled header names its sources by absolute path. Taking them all from the environment,
    # and none from the checkout, keeps a cached one valid in every clone.
    main_file = ctx.var["lockstep_environment"] + "/include/fmt/core.h"
    flags = ["-xc++-header", "-fpch-instantiate-templates", "-Xclang", "-fno-pch-timestamp"]
    for header in ctx.attr.headers:
        flags += ["-include", header]
    command = compile_command(
        ctx,
        ctx.attr.copts + flags + ["-w"],
        source_file = main_file,
        output_file = output.path,
    )
    ctx.actions.run(
        executable = command.compiler,
        arguments = command.arguments,
        inputs = command.files,
        outputs = [output],
        mnemonic = "CppPrecompile",
    )
    return [
        DefaultInfo(files = depset([output])),
        CcInfo(compilation_context = cc_common.create_compilation_context(
            headers = depset([output]),
        )),
    ]

precompiled_header = rule(
    implementation = _precompiled_header_impl,
    attrs = {
        "copts": attr.string_list(doc = "Flags that its users must compile with as well."),
        "headers": attr.string_list(doc = "As they would stand in #include <...>."),
        "_cc_toolchain": attr.label(default = "@bazel_tools//tools/cpp:current_cc_toolchain"),
    },
    fragments = ["cpp"],
    toolchains = ["@bazel_tools//tools/cpp:toolchain_type"],
)
