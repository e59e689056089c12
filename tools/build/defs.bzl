"""cc_library, cc_binary and cc_test with this project's warnings and precompiled headers.

Each takes `torch = False` for code that needs no tensors, which then compiles and starts faster.
Libraries and programs take `hot = False` for code that no step, operator or collective runs.
"""

load("@rules_cc//cc:defs.bzl", "cc_binary", "cc_library", "cc_test")
load(":units.bzl", "units")

_WARNINGS = [
    "-Wall",
    "-Wextra",
    "-Werror",
    # Options are aggregates, and callers name only the fields that they change.
    "-Wno-missing-designated-field-initializers",
    "-Wno-missing-field-initializers",
]

# Sanitized code takes several times as long to optimize.
OPTIMIZE = select({
    Label("//tools/build:unoptimized"): [],
    "//conditions:default": ["-O2"],
})

# For code that is not hot: only the smallest functions are inlined, which compiles faster. -O0 would
# save more, but the linker keeps one copy of each template, and could hand unoptimized strings and
# vectors to the rest of the program.
_INLINE_LITTLE = ["-mllvm=-inline-threshold=0", "-mllvm=-inlinehint-threshold=25"]

def precompiled(torch = True, optimize = True):
    """The precompiled header for such code, as a struct of the `copts` and `deps` that use it."""
    pch = {
        (False, False): Label(":test_pch"),
        (False, True): Label(":plain_pch"),
        (True, False): Label(":torch_test_pch"),
        (True, True): Label(":torch_pch"),
    }[torch, optimize]
    return struct(copts = ["-include-pch", "$(location %s)" % pch], deps = [pch])

def _compilation(name, srcs, torch, hot, optimize):
    pch = precompiled(torch, optimize)

    # Another workspace's sources may repeat a private name, or have flags that the header lacks.
    if native.repository_name() == "@" + Label(":BUILD").workspace_name:
        srcs = units(name, srcs, most = 5 if torch else 8)
    elif not torch:
        pch = struct(copts = [], deps = [])
    copts = _WARNINGS + (OPTIMIZE if optimize else []) + ([] if hot else _INLINE_LITTLE) + pch.copts
    return struct(srcs = srcs, copts = copts, deps = pch.deps)

def _libraries(torch):
    return [Label("//third_party:fmt")] + ([Label("//third_party:torch")] if torch else [])

def lockstep_library(
        name,
        srcs = [],
        deps = [],
        copts = [],
        torch = True,
        optimize = True,
        hot = True,
        **kwargs):
    """A library whose headers are included as "lockstep/<path in the repository>".

    Without `optimize` it is compiled like a test, which suits GoogleMock's heavy templates.
    """
    compilation = _compilation(name, srcs, torch, hot, optimize)
    cc_library(
        name = name,
        srcs = compilation.srcs,
        copts = compilation.copts + copts,
        implementation_deps = compilation.deps,
        include_prefix = "lockstep",
        strip_include_prefix = "/",
        deps = deps + _libraries(torch),
        **kwargs
    )

def lockstep_binary(name, srcs = [], deps = [], copts = [], torch = True, hot = True, **kwargs):
    """A program."""
    compilation = _compilation(name, srcs, torch, hot, optimize = True)
    cc_binary(
        name = name,
        srcs = compilation.srcs,
        copts = compilation.copts + copts,
        deps = deps + _libraries(torch) + compilation.deps,
        **kwargs
    )

def lockstep_test(name, srcs = None, deps = [], copts = [], torch = True, size = "small", **kwargs):
    """A GoogleTest program, from <name>.cc by default. Unoptimized, since that compiles faster."""
    pch = precompiled(torch, optimize = False)
    cc_test(
        name = name,
        size = size,
        srcs = srcs or [name + ".cc"],
        copts = _WARNINGS + pch.copts + copts,
        deps = deps + _libraries(torch) + pch.deps + [Label("//third_party:gtest_main")],
        **kwargs
    )
