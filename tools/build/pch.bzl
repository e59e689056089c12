"""Precompiles installed headers. Parsing LibTorch's costs 20 s per source file otherwise."""

load(":compile.bzl", "compile_command")

# Clang leaves the virtual functions of a precompiled header's templates to its users, each of which
# instantiates them all along with its own first template. With LibTorch that takes seconds. So a
# second precompiled header is such a user, and keeps the result for the others.
_ANY_INSTANTIATION = """
template <int> void lockstep_pch_template() {}
inline void lockstep_pch_user() { lockstep_pch_template<0>(); }
"""

def _precompile(ctx, name, source, base = None):
    output = ctx.actions.declare_file(name)
    flags = ["-xc++-header", "-fpch-instantiate-templates", "-Xclang", "-fno-pch-timestamp", "-w"]
    command = compile_command(
        ctx,
        ctx.attr.copts + flags + (["-include-pch", base.path] if base else []),
        source_file = "-",
        output_file = output.path,
    )

    # A precompiled header names its inputs by absolute path. A source that has no file, and a
    # working folder with one name everywhere, keep a cached one valid in every sandbox and clone.
    ctx.actions.run_shell(
        command = 'echo "$1" | PWD=/proc/self/cwd "${@:2}"',
        arguments = [source, command.compiler] + command.arguments,
        inputs = depset([base] if base else [], transitive = [command.files]),
        outputs = [output],
        use_default_shell_env = True,
        mnemonic = "CppPrecompile",
    )
    return output

def _precompiled_header_impl(ctx):
    includes = "\n".join(["#include <%s>" % header for header in ctx.attr.headers])
    parsed = _precompile(ctx, ctx.label.name + ".parsed.pch", includes)
    output = _precompile(ctx, ctx.label.name + ".pch", _ANY_INSTANTIATION, parsed)
    return [
        DefaultInfo(files = depset([output])),
        CcInfo(compilation_context = cc_common.create_compilation_context(
            headers = depset([parsed, output]),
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
