"""cc_library, cc_binary and cc_test with this project's warnings and precompiled headers.

Each takes `torch = False` for code that needs no tensors, which then compiles and starts faster.
"""

load("@rules_cc//cc:defs.bzl", "cc_binary", "cc_library", "cc_test")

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

def _use(pch):
    return ["-include-pch", "$(location %s)" % pch]

def _libraries(torch):
    return [Label("//third_party:fmt")] + ([Label("//third_party:torch")] if torch else [])

def lockstep_library(name, deps = [], copts = [], torch = True, optimize = True, **kwargs):
    """A library whose headers are included as "lockstep/<path in the repository>".

    Without `optimize` it is compiled like a test, which suits GoogleMock's heavy templates.
    """
    pch = Label("//tools/build:torch_pch" if optimize else "//tools/build:torch_test_pch")
    cc_library(
        name = name,
        copts = _WARNINGS + (OPTIMIZE if optimize else []) + (_use(pch) if torch else []) + copts,
        implementation_deps = [pch] if torch else [],
        include_prefix = "lockstep",
        strip_include_prefix = "/",
        deps = deps + _libraries(torch),
        **kwargs
    )

def lockstep_binary(name, deps = [], copts = [], torch = True, **kwargs):
    """A program."""
    pch = Label("//tools/build:torch_pch")
    cc_binary(
        name = name,
        copts = _WARNINGS + OPTIMIZE + (_use(pch) if torch else []) + copts,
        deps = deps + _libraries(torch) + ([pch] if torch else []),
        **kwargs
    )

def lockstep_test(name, srcs = None, deps = [], copts = [], torch = True, size = "small", **kwargs):
    """A GoogleTest program, from <name>.cc by default. Unoptimized, since that compiles faster."""
    pch = Label("//tools/build:torch_test_pch" if torch else "//tools/build:test_pch")
    cc_test(
        name = name,
        size = size,
        srcs = srcs or [name + ".cc"],
        copts = _WARNINGS + _use(pch) + copts,
        deps = deps + _libraries(torch) + [pch, Label("//third_party:gtest_main")],
        **kwargs
    )
