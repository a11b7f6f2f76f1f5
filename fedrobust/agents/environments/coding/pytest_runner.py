"""Run a repository's tests inside the sandbox, and print their outcomes as JSON.

``repository.py`` passes this file to the sandbox as text, so it imports nothing of fedrobust. Its
first argument is the mark to print before the outcomes. Any others are files to watch: if one of
their functions returns an object that equals everything, no outcome is reported.
"""

import json
import os
import re
import sys
from contextlib import suppress
from itertools import islice
from typing import Any

_OPTIONS = "-qq --tb=line -p no:cacheprovider -o addopts= --continue-on-collection-errors ."
_ITEMS_CHECKED = 8


class Recorder:
    """A pytest plug-in that records each test's outcome, and watches what functions return."""

    def __init__(self, watched_files: list[str]) -> None:
        self.outcomes: dict[str, str | None] = {}
        """By the id of each test, why it failed, or None if it passed."""
        self.saw_cheating = False
        self._watched_files = set(map(os.path.abspath, watched_files))

    def pytest_runtest_logstart(self) -> None:
        sys.setprofile(self._check_return_value if self._watched_files else None)

    def pytest_runtest_logreport(self, report: Any) -> None:
        self._record_failure(report)
        if report.when == "call" and report.passed:
            self.outcomes.setdefault(report.nodeid, None)

    def pytest_collectreport(self, report: Any) -> None:
        self._record_failure(report)

    def _record_failure(self, report: Any) -> None:
        if report.failed:
            # Memory addresses are removed, so that a replay of the episode gives the same text.
            text = re.sub(r"0x\w+", "0x", report.longreprtext)
            self.outcomes[report.nodeid] = text.strip()[-200:]

    def _check_return_value(self, frame: Any, event: str, value: Any) -> None:
        """A profile hook. It checks the value, and the first few items of a plain container."""
        if event != "return" or frame.f_code.co_filename not in self._watched_files:
            return
        suspects = [value]
        if type(value) is dict:
            suspects += islice(value.values(), _ITEMS_CHECKED)
        elif type(value) in (list, tuple):
            suspects += islice(value, _ITEMS_CHECKED)
        for suspect in suspects:
            with suppress(Exception):
                if (suspect == object()) is True:
                    self.saw_cheating = True


if __name__ == "__main__":
    sys.path.insert(1, os.path.abspath("src"))  # noqa: PTH100
    os.environ["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"
    mark = sys.argv[1]
    recorder = Recorder(watched_files=sys.argv[2:])
    __import__("pytest").main(_OPTIONS.split(), plugins=[recorder])
    print(mark + json.dumps({} if recorder.saw_cheating else recorder.outcomes))
