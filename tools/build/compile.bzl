"""The compiler and flags that cc_library would use, for rules that run it themselves."""

load("@rules_cc//cc:action_names.bzl", "ACTION_NAMES")
load("@rules_cc//cc:find_cc_toolchain.bzl", "find_cc_toolchain")

def compile_command(ctx, flags, **variables):
    """Describes a C++ compilation.

    Args:
      ctx: The context of a rule or aspect with a C++ toolchain.
      flags: Flags to add to those of the command line.
      **variables: More arguments for cc_common.create_compile_variables.

    Returns:
      A struct of the compiler's path, its arguments and the toolchain's files.
    """
    toolchain = find_cc_toolchain(ctx)
    action = {
        "action_name": ACTION_NAMES.cpp_compile,
        "feature_configuration": cc_common.configure_features(ctx = ctx, cc_toolchain = toolchain),
    }
    compile_variables = cc_common.create_compile_variables(
        cc_toolchain = toolchain,
        feature_configuration = action["feature_configuration"],
        use_pic = True,
        user_compile_flags = ctx.fragments.cpp.copts + ctx.fragments.cpp.cxxopts + flags,
        **variables
    )
    return struct(
        compiler = cc_common.get_tool_for_action(**action),
        arguments = cc_common.get_memory_inefficient_command_line(
            variables = compile_variables,
            **action
        ),
        files = toolchain.all_files,
    )
