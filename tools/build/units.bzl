"""Compiles a target's sources in groups, since most of a small file's cost is in its headers."""

def units(name, srcs, most):
    """Joins sources into a few translation units, which keep their file names and line numbers.

    Args:
      name: Of the target that they belong to.
      srcs: Its `srcs`. No two of them may define the same name in an unnamed namespace.
      most: How many go into one unit. More save time in a first build, and cost it after an edit.

    Returns:
      The `srcs` to compile in their place.
    """
    sources = [each for each in srcs if each.endswith(".cc")]
    if len(sources) < 2:
        return srcs
    count = (len(sources) + most - 1) // most
    joined = ["%s.unit%d.cc" % (name, index) for index in range(count)]
    for index, unit in enumerate(joined):
        native.genrule(
            name = unit.removesuffix(".cc"),
            srcs = sources[index * len(sources) // count:(index + 1) * len(sources) // count],
            outs = [unit],
            cmd = """for file in $(SRCS); do echo "#line 1 \\"$$file\\""; cat "$$file"; done >$@""",
            visibility = ["//visibility:private"],
        )
    return select({
        Label(":separate_sources"): srcs,
        "//conditions:default": joined + [each for each in srcs if each not in sources],
    })
