"""Runs clang-tidy on each target as a cached build action: bazel build --config=tidy //...

A target's sources are read as one unit, since clang-tidy spends ten seconds on LibTorch's headers
for each. So two of them cannot define the same name in an unnamed namespace.
"""

load(":compile.bzl", "compile_command")

def _clang_tidy_impl(target, ctx):
    if ctx.rule.kind not in ["cc_binary", "cc_library", "cc_test"]:
        return []
    own = getattr(ctx.rule.attr, "implementation_deps", [])
    context = cc_common.merge_compilation_contexts(
        compilation_contexts = [each[CcInfo].compilation_context for each in [target] + own],
    )
    command = compile_command(
        ctx,
        [ctx.expand_location(flag, ctx.rule.attr.deps + own) for flag in ctx.rule.attr.copts],
        include_directories = context.includes,
        quote_include_directories = context.quote_includes,
        system_include_directories = context.system_includes,
        preprocessor_defines = depset(ctx.rule.attr.local_defines, transitive = [context.defines]),
    )
    sources = [each for each in ctx.rule.files.srcs if each.extension == "cc"]
    if not sources:
        return []
    stamp = ctx.actions.declare_file(ctx.label.name + ".tidy")
    ctx.actions.run_shell(
        command = 'stamp=$1; shift; "$@" >"$stamp" 2>&1 || { cat "$stamp"; exit 1; }',
        arguments = [
            stamp.path,
            ctx.var["lockstep_environment"] + "/bin/clang-tidy",
            "--quiet",
            "--config-file=" + ctx.file._config.path,
            sources[-1].path,
            "--",
        ] + command.arguments + ["--include=" + each.path for each in sources[:-1]],
        inputs = depset(sources + [ctx.file._config], transitive = [context.headers]),
        outputs = [stamp],
        use_default_shell_env = True,
        mnemonic = "ClangTidy",
        progress_message = "Linting %{label}",
    )
    return [OutputGroupInfo(clang_tidy = depset([stamp]))]

clang_tidy = aspect(
    implementation = _clang_tidy_impl,
    attrs = {
        "_cc_toolchain": attr.label(default = "@bazel_tools//tools/cpp:current_cc_toolchain"),
        "_config": attr.label(default = "//:.clang-tidy", allow_single_file = True),
    },
    fragments = ["cpp"],
    toolchains = ["@bazel_tools//tools/cpp:toolchain_type"],
)
