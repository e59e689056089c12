#!/usr/bin/env python3
"""The proof's own logic. It runs from the root of Bazel's runfiles."""

import copy
import sys
import tempfile
import unittest
from pathlib import Path
from unittest import mock

sys.path[0] = "tools"

from proof import commands, gated_tests, measurements, report  # noqa: E402
from proof.progress import Check, OutOfTime, Progress  # noqa: E402
from proof.results import Result  # noqa: E402


class Comparing(unittest.TestCase):
    virtual: list[measurements.Line]

    @classmethod
    def setUpClass(cls) -> None:
        cls.virtual = measurements.lines_of(Path("tools/proof/observe"), 50)

    def failures_with(self, name: str, **changes: object) -> list[str]:
        real = copy.deepcopy(self.virtual)
        real[0]["gpu"] = "real"
        next(line for line in real[1:] if line["name"] == name).update(changes)
        results = measurements.compare(self.virtual, real)
        return [each.name for each in results if each.verdict != "passed"]

    def test_the_virtual_gpu_does_what_cuda_documents(self) -> None:
        seen = {line["name"]: line["seen"] for line in self.virtual[1:]}
        self.assertEqual(seen["bytes: ten floats"], 40)
        self.assertEqual(seen["values: the sizes of autocast's dtypes"], [2, 4, 4, 2])
        self.assertEqual(seen["errors: a pebibyte"], "out of memory")
        self.assertEqual((seen["waits: item"], seen["waits: arithmetic"]), ("waits", "goes on"))

    def test_each_kind_of_difference_fails_its_own_row(self) -> None:
        product = "values: a product in float32"
        values = next(line["seen"] for line in self.virtual[1:] if line["name"] == product)
        self.assertEqual(self.failures_with(product, seen=[x + 1e-5 for x in values]), [])
        for name, seen in [
            (product, [values[0] + 0.1, *values[1:]]),
            (product, [None, *values[1:]]),
            (product, values[1:]),
            ("bytes: ten floats", 512),
            ("errors: adding a CPU tensor", "accepted"),
            ("waits: item", "goes on"),
        ]:
            self.assertEqual(self.failures_with(name, seen=seen), [name])
        self.assertEqual(self.failures_with(product, threw="No kernel."), [product])

    def test_a_second_virtual_gpu_proves_nothing(self) -> None:
        results = measurements.compare(self.virtual, self.virtual)
        self.assertEqual({each.verdict for each in results}, {"skipped"})


class Resuming(unittest.TestCase):
    def setUp(self) -> None:
        self.file = Path(self.enterContext(tempfile.TemporaryDirectory())) / "progress.json"
        self.now = 0.0
        self.enterContext(mock.patch("time.monotonic", lambda: self.now))
        self.started = ""

    def check(self, name: str) -> Check:
        def take_four_seconds(seconds: float) -> list[Result]:
            self.started += name
            self.now += min(seconds, 4)
            return [Result(name, "passed" if seconds >= 4 else "failure")]

        return take_four_seconds

    def call(self, subject: str = "one", total: float = 100, limit: float = 5) -> str:
        """A call of 10 s on checks a to e. It returns the first letter of each verdict."""
        progress = Progress(self.file, subject, 10, total)
        try:
            progress.run("part", {name: self.check(name) for name in "abcde"}, limit)
            progress.finished = True
        except OutOfTime:
            pass
        progress.save()
        return "".join(each.verdict[0] for each in progress.results("part"))

    def test_each_call_goes_on_and_repeats_only_what_it_had_to_cut_short(self) -> None:
        self.assertEqual([self.call() for _ in range(4)], ["pp", "pppp", "ppppp", "pp"])
        self.assertEqual(self.started, "abc" + "cde" + "e" + "abc")

    def test_other_sources_begin_anew(self) -> None:
        self.assertEqual([self.call("one"), self.call("other")], ["pp", "pp"])

    def test_what_the_total_leaves_no_time_for_fails(self) -> None:
        self.assertEqual([self.call(total=15), self.call(total=15)], ["pp", "pppff"])

    def test_a_check_that_passes_its_own_limit_fails(self) -> None:
        self.assertEqual(self.call(limit=1), "fffff")


class Reporting(unittest.TestCase):
    def test_only_a_pass_on_a_gpu_without_any_failure_is_a_proof(self) -> None:
        on_cpu = Result("build", "passed", used_gpu=False)
        for verdicts, status in [
            (["skipped"], 1),
            (["skipped", "passed"], 0),
            (["failure", "passed"], 1),
        ]:
            results = [on_cpu, *(Result("test", each) for each in verdicts)]
            self.assertEqual(report.verdict(results, finished=True)[0], status)
            self.assertEqual(report.verdict(results, finished=False)[0], 3)

    def test_a_program_s_words_stay_text(self) -> None:
        results = [Result("a|b", "skipped", "<b>\n*"), Result("c", "failure", "# one\n```")]
        page = report.write("Failed.", {}, {"Tests": results})
        self.assertIn("| a\\|b | skipped | \\<b\\> \\* |\n", page)
        self.assertIn("\n    # one\n    ```\n", page)


class Running(unittest.TestCase):
    def test_a_gated_test_is_found_and_skips_with_its_reason(self) -> None:
        program = Path("testing/gpu_mode_test").absolute()
        self.enterContext(mock.patch.dict("os.environ", CUDA_VISIBLE_DEVICES=""))
        name = gated_tests.list_tests(program, "Gpu/*")[0]
        result = gated_tests.run_test(program, name, 50)
        self.assertEqual(result.verdict, "skipped")
        self.assertRegex(result.text, r"^It needs \d real GPU")
        self.assertEqual(gated_tests.run_test(program, name[4:], 50).verdict, "passed")
        self.assertEqual(gated_tests.run_test(program, "No.Such", 50).verdict, "failure")

    def test_a_command_is_ended_at_its_limit(self) -> None:
        self.assertIsNone(commands.run(["sleep", "1000"], 0.01).status)
        self.assertEqual(commands.running, set())


if __name__ == "__main__":
    unittest.main()
