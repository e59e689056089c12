"""Turns a folder of scenario files into tests."""

load("@rules_cc//cc:defs.bzl", "cc_test")

def scenario_test(name, folder, deps = [], data = [], also_in_processes = False, **kwargs):
    """A test program with a test for each scenario in and below a folder.

    Args:
      name: Of the test target.
      folder: Relative to the calling package.
      deps: Libraries that register modules with RegisterModel. They need `alwayslink = True`.
      data: Files outside the folder that its scenarios name.
      also_in_processes: Runs each scenario of up to 8 processes on real ones too, and requires the
        simulator's outcome and weights of it.
      **kwargs: For cc_test, such as `srcs` that register modules.
    """
    cc_test(
        name = name,
        data = native.glob([folder + "/**"], allow_empty = False) + data,
        env = {
            "LOCKSTEP_ALSO_IN_PROCESSES": "1" if also_in_processes else "",
            "LOCKSTEP_SCENARIOS": "./%s/%s" % (native.package_name(), folder),
        },
        deps = deps + [Label("//scenarios:test_main")],
        **kwargs
    )
