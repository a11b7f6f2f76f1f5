"""Make coding tasks from a user's repository, by removing the bodies of tested functions.

The repository's tests have to share a process with the agent's code, which could tamper with them.
So a task is judged in a fresh copy that takes only the broken files from the agent, and beside a
control test that must fail.
"""

import re
import secrets
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from fedrobust.agents.environments.coding.challenge import (
    RESULTS_MARK,
    Challenge,
    Files,
    Fix,
    Outcomes,
    reported_outcomes,
)
from fedrobust.agents.environments.coding.sources import Target, find_targets, hide_test, stub_out
from fedrobust.agents.environments.folders import digest_of, read_folder
from fedrobust.agents.environments.sandbox import Limits, Sandbox
from fedrobust.errors import InputError

_MAX_FOLDER_BYTES = 32 << 20
_STUB = "raise NotImplementedError"
_TEST_FILE = re.compile(r"(^|/)(tests?/|test_[^/]*$|[^/]*_test\.py$|conftest\.py$)")


@dataclass(frozen=True)
class RepositoryChallenge(Challenge):
    """A task in a user's repository, from which some functions' bodies have been removed."""

    repository: "Repository"
    tests_by_subtask: Mapping[str, Collection[str]]
    """For each subtask, the tests that fail without its function."""

    def test(self, files: Files) -> Outcomes | str:
        return self.repository.run_tests(files)

    def judge(self, files: Files) -> dict[str, float]:
        """A subtask earns its reward if its tests pass, and so do all that belong to no subtask."""
        agents_files = {fix.path: files[fix.path] for fix in self.fixes}
        control = f"test_{secrets.token_hex(4)}"
        control_file = {f"{control}.py": f"def {control}():\n    assert 1 == 2\n"}
        fresh_copy = {**self.repository.files, **agents_files, **control_file}
        outcomes = self.repository.run_tests(fresh_copy, watched=agents_files)
        if isinstance(outcomes, str) or not outcomes.get(f"{control}.py::{control}"):
            return dict.fromkeys(self.tests_by_subtask, 0.0)  # the control test did not fail

        passed = _passed(outcomes)
        other_tests = self.repository.passing_tests.difference(*self.tests_by_subtask.values())
        return {
            subtask: float(passed >= {*tests, *other_tests})
            for subtask, tests in self.tests_by_subtask.items()
        }


class Repository:
    """A user's repository in memory, with the tests that pass and the functions to remove."""

    def __init__(self, folder: str, limits: Limits) -> None:
        """Read ``folder`` and run its tests. Raise ``InputError`` if it can give no task."""
        contents = read_folder(folder, _MAX_FOLDER_BYTES, lambda _: True)
        self.digest = digest_of(contents)
        self.files = {path: _decode(path, content) for path, content in contents.items()}
        self._runner = Path(__file__).with_name("pytest_runner.py").read_text()
        # An installed copy of the same package would give the answers away.
        self._sandbox = Sandbox(limits, packages=True, hidden=_installable_names(self.files))
        self.passing_tests = self._find_passing_tests(folder)

        self.targets: list[Target] = []
        for path, text in self.files.items():
            if path.endswith(".py") and not _TEST_FILE.search(path):
                self.targets += find_targets(path, text)
        if not self.targets:
            raise InputError(f"{folder} has no function to break. Name a Python repository.")
        self._tests_by_target: dict[Target, list[str]] = {}

    def run_tests(self, files: Files, watched: Collection[str] = ()) -> Outcomes | str:
        """Run pytest on ``files``. If it cannot run, return a text that says why.

        No test counts if a function in a ``watched`` file returns an object that equals everything.
        """
        run = self._sandbox.run(files, "-c", self._runner, RESULTS_MARK, *watched)
        return reported_outcomes(run)

    def tests_of(self, target: Target) -> list[str]:
        """The tests that fail without ``target``. They are found on first use, and remembered.

        A function has none if all tests would pass with an empty body in its place.
        """
        if target not in self._tests_by_target:
            is_checked = bool(self._tests_broken_by(target, "pass"))
            tests = self._tests_broken_by(target, _STUB) if is_checked else []
            self._tests_by_target[target] = tests
        return self._tests_by_target[target]

    def challenge(self, targets: Sequence[Target]) -> RepositoryChallenge:
        """Make the task of writing the bodies of ``targets`` again."""
        files = self._files_with_stubs(targets, _STUB)
        tests_by_subtask = {}
        for target in targets:
            tests = self.tests_of(target)
            tests_by_subtask[f"{target.path}:{target.def_line} {target.name}"] = tests
            _hide_tests(files, tests)
        # ``Environment.expert`` mends from the top, so that later fixes' line numbers hold.
        fixes = [self._fix(target) for target in sorted(targets)]
        instructions = dict.fromkeys(
            f"Write the missing body of {target.name} in {target.path}." for target in targets
        )
        return RepositoryChallenge("\n".join(instructions), files, fixes, self, tests_by_subtask)

    def _find_passing_tests(self, folder: str) -> set[str]:
        outcomes = self.run_tests(self.files)
        cause: str | None
        if isinstance(outcomes, str):
            cause = outcomes
        elif _passed(outcomes):
            return _passed(outcomes)
        else:
            cause = next(iter(outcomes.values()), "None was found.")
        raise InputError(
            f"No test of {folder} passes in the sandbox. {cause}\nInstall pytest and the "
            "repository's dependencies beside fedrobust, or raise seconds or memory_mb."
        )

    def _tests_broken_by(self, target: Target, stub: str) -> list[str]:
        """The tests that fail with ``stub`` as the body. Empty if some tests then cannot run."""
        outcomes = self.run_tests(self._files_with_stubs([target], stub))
        if isinstance(outcomes, str) or not self.passing_tests.issubset(outcomes):
            return []
        return sorted(self.passing_tests - _passed(outcomes))

    def _fix(self, target: Target) -> Fix:
        """The edit from the stubbed function to the original. Both texts start at its ``def``."""
        source = self.files[target.path]
        start = target.def_line - 1
        old = stub_out(source, [target], _STUB).split("\n")[start : target.first_body_line]
        new = source.split("\n")[start : target.last_line]
        name = target.name.rpartition(".")[2]
        return Fix(name, target.path, "\n".join(old), "\n".join(new), target.def_line)

    def _files_with_stubs(self, targets: Sequence[Target], stub: str) -> dict[str, str]:
        files = dict(self.files)
        for path in {target.path for target in targets}:
            in_file = [target for target in targets if target.path == path]
            files[path] = stub_out(files[path], in_file, stub)
        return files


def _passed(outcomes: Outcomes) -> set[str]:
    return {name for name, failure in outcomes.items() if failure is None}


def _hide_tests(files: dict[str, str], tests: Sequence[str]) -> None:
    """Remove from ``files`` all but the first of these test functions, or else the only one.

    ``tests`` are pytest's ids, such as ``path::Class::name[parameters]``.
    """
    functions = list(dict.fromkeys(test.partition("[")[0] for test in tests))
    hidden = functions[1:] if len(functions) > 1 else functions
    for function in hidden:
        path = function.partition("::")[0]
        if path in files:
            files[path] = hide_test(files[path], function.rpartition("::")[2])


def _installable_names(files: Files) -> set[str]:
    """The names of the packages and modules that installing the repository could have copied."""
    paths = [PurePosixPath(path) for path in files if path.endswith(".py")]
    packages = {path.parent for path in paths if path.name == "__init__.py"}
    top_packages = {
        package.name for package in packages if package.name and package.parent not in packages
    }
    top_modules = {path.name for path in paths if str(path.parent) in (".", "src")}
    under_src = {path.parts[1] for path in paths if path.parts[0] == "src"}
    return top_packages | top_modules | under_src


def _decode(path: str, content: bytes) -> str:
    """Decode a file so that any bytes can be written back unchanged.

    Python source also loses its byte-order mark and its CRLF line endings, as when Python reads it.
    """
    text = content.decode(errors="surrogateescape")
    if path.endswith(".py"):
        return text.removeprefix("\ufeff").replace("\r\n", "\n")
    return text
