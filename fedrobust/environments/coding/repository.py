"""Tasks made from a user's repository, by taking out the bodies of functions that its tests cover.

Those tests must share a process with the agent's code. So they are judged in a fresh copy, which
takes only the agent's versions of the broken files, and beside tests that have to fail.
"""

import ast
import re
import secrets
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import NamedTuple

from fedrobust.environments.coding.challenge import MARK, Challenge, Files, Fix, outcomes
from fedrobust.environments.folders import read_folder
from fedrobust.environments.sandbox import Limits, Sandbox
from fedrobust.errors import InputError

MOST_BYTES = 32 << 20

_STUB = "raise NotImplementedError"
_TEST_FILE = re.compile(r"(^|/)(tests?/|test_[^/]*$|[^/]*_test\.py$|conftest\.py$)")
_PYTEST = f"""
import json, os, sys
sys.path.insert(1, os.path.abspath("src"))
os.environ["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"
import pytest
found = {{}}
class Recorder:
    def pytest_runtest_logreport(self, report):
        if report.failed:
            found[report.nodeid] = report.longreprtext.strip()[-200:]
        elif report.when == "call" and report.passed:
            found.setdefault(report.nodeid, None)
    def pytest_collectreport(self, report):
        if report.failed:
            found[report.nodeid] = report.longreprtext.strip()[-200:]
options = "-qq --tb=line -p no:cacheprovider -o addopts= --continue-on-collection-errors ."
pytest.main(options.split(), plugins=[Recorder()])
print({MARK!r} + json.dumps(found))
"""

Definition = ast.FunctionDef | ast.AsyncFunctionDef


class Target(NamedTuple):
    path: str
    name: str
    first: int
    """The lines of its body, after any docstring, from 1."""
    last: int


@dataclass(frozen=True)
class Broken(Challenge):
    repository: "Repository"
    needed: Mapping[str, Collection[str]]
    """For each subtask, the tests that its breaking made fail."""

    def test(self, files: Files) -> dict[str, str | None] | str:
        return self.repository.tested(files)

    def judge(self, files: Files) -> dict[str, float]:
        own = {fix.path: files[fix.path] for fix in self.fixes}
        control = f"test_{secrets.token_hex(4)}"
        trap = {f"{control}.py": f"def {control}():\n    assert 1 == 2\n"}
        found = self.repository.tested({**self.repository.files, **own, **trap})
        if isinstance(found, str) or not found.get(f"{control}.py::{control}"):
            return dict.fromkeys(self.needed, 0.0)
        passed = {name for name, failure in found.items() if failure is None}
        others = self.repository.passing.difference(*self.needed.values())
        return {name: float(passed >= {*tests, *others}) for name, tests in self.needed.items()}


class Repository:
    """It has run its own tests. Which of them cover a function is found on first use."""

    def __init__(self, folder: str, limits: Limits) -> None:
        content = read_folder(folder, MOST_BYTES, lambda _: True)
        self.folder = folder
        self.files = {path: _text(path, raw) for path, raw in content.items()}
        tops = {PurePosixPath(path.removeprefix("src/")).parts[0] for path in self.files}
        # An installed copy of the same package would give the answers away.
        self._sandbox = Sandbox(limits, packages=True, hidden=tops - {"test", "tests"})
        found = self.tested(self.files)
        if isinstance(found, str) or None not in found.values():
            cause = (
                found if isinstance(found, str) else next(iter(found.values()), "None was found.")
            )
            raise InputError(
                f"No test of {folder} passes in the sandbox. {cause}\nInstall pytest and the "
                "repository's dependencies beside fedrobust, or raise seconds or memory_mb."
            )
        self.passing = {name for name, failure in found.items() if failure is None}
        sources = (path for path in self.files if path.endswith(".py"))
        self.targets = [each for path in sources for each in _targets(path, self.files[path])]
        if not self.targets:
            raise InputError(f"{folder} has no function to break. Name a Python repository.")
        self._covering: dict[Target, list[str]] = {}

    def tested(self, files: Files) -> dict[str, str | None] | str:
        return outcomes(self._sandbox.run(files, "-c", _PYTEST))

    def covering(self, target: Target) -> list[str]:
        """The tests that fail without ``target``. None, if the suite then cannot run."""
        if target not in self._covering:
            found = self.tested(self._without([target]))
            ran = not isinstance(found, str) and self.passing <= found.keys()
            failed = [name for name in sorted(self.passing) if ran and found[name]]  # type: ignore[index]
            self._covering[target] = failed
        return self._covering[target]

    def broken(self, targets: Sequence[Target]) -> Broken:
        """Of each function's tests, all but one are hidden. If it has only one, that is."""
        files, needed = self._without(targets), {}
        for each in targets:
            needed[f"{each.path}:{each.first} {each.name}"] = self.covering(each)
        for tests in needed.values():
            functions = list(dict.fromkeys(name.partition("[")[0] for name in tests))
            for name in functions[1:] or functions:
                path, *_, function = name.split("::") if "::" in name else (name, "")
                files[path] = _hiding(files.get(path, ""), function)
        fixes = []
        for each in sorted(targets):  # from the top, so that each is at its own lines again
            lines = self.files[each.path].split("\n")
            head = [*lines[: each.first - 1]]
            start = max(
                i for i, line in enumerate(head) if re.search(rf"def\s+{each.name}\b", line)
            )
            old = "\n".join([*head[start:], _stub(lines, each)])
            fixes.append(
                Fix(each.name, each.path, old, "\n".join(lines[start : each.last]), start + 1)
            )
        goal = "\n".join(
            f"Write the missing body of {each.name} in {each.path}." for each in targets
        )
        return Broken(goal, files, fixes, self, needed)

    def _without(self, targets: Sequence[Target]) -> dict[str, str]:
        files = dict(self.files)
        for each in sorted(targets, reverse=True):
            lines = files[each.path].split("\n")
            lines[each.first - 1 : each.last] = [_stub(lines, each)]
            files[each.path] = "\n".join(lines)
        return files


def _text(path: str, raw: bytes) -> str:
    """Any bytes survive the way back. Source has one kind of line ending, as Python reads it."""
    text = raw.decode(errors="surrogateescape")
    return text.removeprefix("\ufeff").replace("\r\n", "\n") if path.endswith(".py") else text


def _stub(lines: Sequence[str], target: Target) -> str:
    line = lines[target.first - 1]
    return line[: len(line) - len(line.lstrip())] + _STUB


def _definitions(source: str) -> Iterator[Definition]:
    """Functions and methods, and not those nested in them."""
    try:
        tree = ast.parse(source)
    except (SyntaxError, ValueError, RecursionError):
        return
    for node in tree.body:
        inner = node.body if isinstance(node, ast.ClassDef) else [node]
        yield from (each for each in inner if isinstance(each, Definition))


def _targets(path: str, source: str) -> Iterator[Target]:
    lines = source.split("\n")
    for node in () if _TEST_FILE.search(path) else _definitions(source):
        body = node.body[ast.get_docstring(node) is not None :]
        if body and not lines[body[0].lineno - 1][: body[0].col_offset].strip():
            yield Target(path, node.name, _first_line(body[0]), node.end_lineno or node.lineno)


def _first_line(node: ast.stmt) -> int:
    return min(each.lineno for each in (node, *getattr(node, "decorator_list", ())))


def _hiding(source: str, function: str) -> str:
    lines = source.split("\n")
    for node in reversed([each for each in _definitions(source) if each.name == function]):
        indent = lines[node.lineno - 1][: node.col_offset]
        lines[_first_line(node) - 1 : node.end_lineno] = [f"{indent}pass  # a hidden test"]
    return "\n".join(lines)
