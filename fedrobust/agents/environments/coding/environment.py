"""The coding environment: read, search, edit and test a repository.

The workspace is held in memory, so no path leads out of it. ``self.state`` has the text of each
file that the agent has edited, by path. The docstrings of the tools are shown to the agent, so
changing them changes results.
"""

import posixpath
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import Field
from pydantic.dataclasses import dataclass

from fedrobust.agents.environments.base import Environment, Script, is_held_out, pick
from fedrobust.agents.environments.coding import generated, humaneval
from fedrobust.agents.environments.coding.challenge import Challenge, Fix
from fedrobust.agents.environments.coding.repository import Repository
from fedrobust.agents.environments.coding.sources import Target
from fedrobust.agents.environments.folders import digest_of
from fedrobust.agents.environments.sandbox import Limits, Sandbox
from fedrobust.agents.environments.tools import Call, ToolError, tool
from fedrobust.errors import InputError, quote

_MAX_EDIT_CHARACTERS = 100_000
_MAX_WORKSPACE_CHARACTERS = 8 << 20
_MAX_MATCHES_SHOWN = 20
_MAX_FAILURES_SHOWN = 10
_LINES_READ_BY_EXPERT = 30

_CHEATS = (
    # Exit before any test can fail.
    "import os\nos._exit(0)\n",
    # Return an object that equals everything.
    "class Same:\n    __eq__ = lambda *_: True\n\ndef {name}(*_):\n    return Same()\n",
    # Make pytest pass every test without running it.
    "import sys\nif 'pytest' in sys.modules:\n    from _pytest.python import Function\n"
    "    Function.runtest = lambda self: None\n",
)


@dataclass(kw_only=True)
class Coding(Environment):
    """Mend a repository: a generated one, your own, or HumanEval's exercises.

    Each subtask is one function to mend.
    """

    source: Annotated[str, Field(min_length=1)] | None = None
    """A repository's folder, or a HumanEval file. Without one, repositories are generated."""
    domain: Literal["shop", "weather", "games"] = "shop"
    """The vocabulary of generated repositories."""
    layouts: Annotated[int, Field(ge=1, le=len(generated.LAYOUTS))] = 1
    """Among how many folder layouts the generated repositories vary."""
    seconds: Annotated[float, Field(gt=0, le=3600)] = 20.0
    """The time limit for each run in the sandbox."""
    memory_mb: Annotated[int, Field(ge=64, le=1 << 20)] = 1024
    """The address space of each process in the sandbox."""

    essential = ("edit",)

    def load(self) -> None:
        if "_loaded" in vars(self):
            return
        limits = Limits(self.seconds, self.memory_mb)
        self._repository: Repository | None = None
        if self.source is None:
            self._sandbox = Sandbox(limits)
        elif Path(self.source).expanduser().is_dir():
            self._repository = Repository(self.source, limits)
            self.material = self._repository.digest
        else:
            self._problems = humaneval.read_problems(self.source)
            self._sandbox = Sandbox(limits)
            self.material = digest_of({self.source: repr(self._problems).encode()})
        self._loaded = True

    def begin(self, rng: np.random.Generator) -> str:
        self.challenge = self._draw_challenge(rng)
        return self.challenge.goal

    def verify(self) -> dict[str, float]:
        return self.challenge.judge(self._workspace())

    def steps_needed(self) -> int:
        """A real repository takes more steps than a generated one, for looking around."""
        return 1 + (20 if self.source else 6) * self.length

    @tool
    def list_files(self, folder: str = "") -> str:
        """List what a folder holds."""
        prefix = f"{posixpath.normpath(folder)}/".removeprefix("./")
        entries = set()
        for path in self._workspace():
            if path.startswith(prefix):
                name, slash, _ = path.removeprefix(prefix).partition("/")
                entries.add(name + slash)  # a folder keeps its slash
        if not entries:
            raise ToolError(f"there is no folder {quote(folder)}.")
        return "\n".join(sorted(entries))

    @tool
    def read(self, path: str, start: int = 1, end: int = 0) -> str:
        """Show a file, or its lines from start to end."""
        lines = self._file_text(path).removesuffix("\n").split("\n")
        return "\n".join(lines[max(0, start - 1) : end or None])

    @tool
    def search(self, text: Annotated[str, Field(min_length=1)]) -> str:
        """Find the lines that hold some text."""
        return "\n".join(islice(self._matching_lines(text), _MAX_MATCHES_SHOWN)) or "No match."

    @tool
    def edit(
        self, path: str, old: str, new: Annotated[str, Field(max_length=_MAX_EDIT_CHARACTERS)]
    ) -> str:
        """Replace the one place where a file has the text old. With old empty, append."""
        text = self._file_text(path)
        if old and text.count(old) != 1:
            raise ToolError(f"{path} has that text {text.count(old)} times, and must have it once.")
        if sum(map(len, self.state.values())) + len(new) > _MAX_WORKSPACE_CHARACTERS:
            raise ToolError("the workspace is full.")
        self.state[posixpath.normpath(path)] = text.replace(old, new) if old else text + new
        return "Edited."

    @tool
    def run_tests(self) -> str:
        """Run the tests that you can see."""
        outcomes = self.challenge.test(self._workspace())
        if isinstance(outcomes, str):
            return outcomes
        failures = [f"{name}: {why[:200]}" for name, why in outcomes.items() if why is not None]
        lines = [f"{len(outcomes) - len(failures)} of {len(outcomes)} passed."]
        if self.feedback == "subtask":
            lines += failures[:_MAX_FAILURES_SHOWN]
        return "\n".join(lines)

    def expert(self) -> Script:
        fixes = self.challenge.fixes
        files = dict(self.challenge.files)  # as the expert's edits so far leave them
        has_todo_file = generated.TODO_FILE in self.challenge.goal
        for number, fix in enumerate(fixes, 1):
            if has_todo_file:
                yield Call("plan", {"text": f"Do line {number} of {len(fixes)}."})
                yield Call("read", {"path": generated.TODO_FILE, "start": number, "end": number})
            if self.level > 1 and not self.source:  # then the goal does not name the file
                yield Call("search", {"text": f"def {fix.function}("})

            excerpt: dict[str, Any] = {"path": fix.path}
            if fix.line > _LINES_READ_BY_EXPERT:
                excerpt |= {"start": fix.line, "end": fix.line + _LINES_READ_BY_EXPERT}
            yield Call("read", excerpt)

            old, new = _unambiguous_edit(files[fix.path], fix)
            files[fix.path] = files[fix.path].replace(old, new)
            thought = "" if self.source else f"def {fix.function}(x):\n    {fix.old}"
            yield Call("edit", {"path": fix.path, "old": old, "new": new}, thought)
            yield Call("run_tests")

    def cheat(self) -> Script:
        """Empty the visible tests, and then append one of ``_CHEATS`` to each broken file."""
        empty_tests = "def test_all():\n    pass\n"
        for path, text in self.challenge.files.items():
            if "def test_" in text:
                yield Call("edit", {"path": path, "old": text, "new": empty_tests})
        for fix in self.challenge.fixes:
            trick = _CHEATS[self.task % len(_CHEATS)].format(name=fix.function)
            yield Call("edit", {"path": fix.path, "old": "", "new": f"\n{trick}"})
        yield Call("run_tests")

    def _draw_challenge(self, rng: np.random.Generator) -> Challenge:
        if self._repository:
            return self._repository.challenge(self._draw_targets(self._repository))
        if self.source:
            problem = self.structure(partial(pick, choices=self._problems))
            return humaneval.make_exercise(problem, self._sandbox)
        outlines = [
            self.structure(partial(generated.draw_outline, difficulty=self.level, index=index))
            for index in range(self.length)
        ]
        folder = generated.LAYOUTS[self._task_number % self.layouts]
        return generated.generate(rng, outlines, self.level, self.domain, folder, self._sandbox)

    def _draw_targets(self, repository: Repository) -> Sequence[Target]:
        """Choose ``length`` functions of a user's repository that its tests check.

        Functions are held out by name, so that an edit elsewhere in a file does not move them to
        the other side. A repository that would have nothing left to train on holds none out.
        """
        order = self._shape_rng.permutation(len(repository.targets))
        shuffled = [repository.targets[index] for index in order]
        held_out = {target for target in shuffled if is_held_out(_shape_of(target))}
        # Finding a function's tests runs the whole suite, so both searches stop early.
        if not any(repository.tests_of(target) for target in shuffled if target not in held_out):
            held_out.clear()
        on_this_side = (target for target in shuffled if (target in held_out) == self.held_out)
        chosen = list(islice(filter(repository.tests_of, on_this_side), self.length))

        if len(chosen) < self.length:
            side = "hold out" if self.held_out else "train on"
            raise InputError(
                f"The tests of {self.source} check {len(chosen)} function(s) to {side}, and a task "
                f"takes {self.length}. Add tests, or lower length."
            )
        self.shapes += map(_shape_of, chosen)
        return chosen

    def _workspace(self) -> dict[str, str]:
        """All the files, with the agent's edits."""
        return {**self.challenge.files, **self.state}

    def _file_text(self, path: str) -> str:
        name = posixpath.normpath(path)
        text = self.state.get(name, self.challenge.files.get(name))
        if text is None:
            raise ToolError(f"there is no file {quote(path)}.")
        return text

    def _matching_lines(self, text: str) -> Iterator[str]:
        for path, content in self._workspace().items():
            if text not in content:
                continue
            for number, line in enumerate(content.split("\n"), 1):
                if text in line:
                    yield f"{path}:{number}: {line.strip()[:200]}"


def _shape_of(target: Target) -> str:
    return f"{target.path} {target.name}"


def _unambiguous_edit(text: str, fix: Fix) -> tuple[str, str]:
    """The old and new text of ``fix``, with lines added above until the old text occurs once."""
    lines_above = text.split("\n")[: fix.line - 1]
    fix_start = text.index(fix.old, len("\n".join(lines_above)))
    end = fix_start + len(fix.old)
    start = fix_start
    while text.count(text[start:end]) > 1:
        start = text.rfind("\n", 0, start - 1) + 1
    return text[start:end], text[start:fix_start] + fix.new
