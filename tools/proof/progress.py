"""Runs the checks of a proof within the time of one call, and keeps their results for the next."""

import json
import threading
import time
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict
from pathlib import Path

from proof.results import Result

# It gets the seconds that it may take.
Check = Callable[[float], list[Result]]


class OutOfTime(Exception):
    """This call has done what it can."""


class Progress:
    def __init__(self, file: Path, subject: str, seconds: float, total_seconds: float) -> None:
        """It goes on from `file` if that holds an unfinished proof of the same `subject`."""
        saved = json.loads(file.read_text()) if file.exists() else {}
        if saved.get("subject") != subject or saved["finished"]:
            saved = {"seconds": 0, "parts": {}}
        self.parts: dict[str, dict[str, list[Result]]] = {
            part: {name: [Result(**each) for each in results] for name, results in checks.items()}
            for part, checks in saved["parts"].items()
        }
        self.finished = False
        self._file = file
        self._subject = subject
        self._start = time.monotonic() - saved["seconds"]
        self._last_call = saved["seconds"] + seconds >= total_seconds
        self._deadline = self._start + min(saved["seconds"] + seconds, total_seconds)
        self._lock = threading.Lock()

    def seconds(self) -> float:
        """Of all calls so far."""
        return time.monotonic() - self._start

    def results(self, part: str) -> list[Result]:
        return [each for results in self.parts.get(part, {}).values() for each in results]

    def run(self, part: str, checks: Mapping[str, Check], limit: float, jobs: int = 1) -> None:
        """Runs those that have no result yet, each for at most `limit` seconds."""
        done = self.parts.setdefault(part, {})

        def attempt(name: str) -> None:
            seconds = min(limit, self._deadline - time.monotonic())
            results = checks[name](seconds) if seconds > 0 else []
            failed = any(each.verdict == "failure" for each in results)
            if seconds <= 0 or (failed and time.monotonic() >= self._deadline):
                if not self._last_call:
                    return
                results = [Result(name, "failure", "The proof's time was up before it had ended.")]
            with self._lock:
                done[name] = results
                for each in results:
                    print(f"{each.verdict:8}{each.name}", flush=True)
                self.save()

        with ThreadPoolExecutor(jobs) as pool:
            list(pool.map(attempt, [name for name in checks if name not in done]))
        if not done.keys() >= checks.keys():
            raise OutOfTime

    def save(self) -> None:
        state = {
            "subject": self._subject,
            "finished": self.finished,
            "seconds": self.seconds(),
            "parts": self.parts,
        }
        draft = self._file.with_suffix(".draft")
        draft.write_text(json.dumps(state, default=asdict))
        draft.replace(self._file)
