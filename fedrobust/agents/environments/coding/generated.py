"""Generate coding tasks: small integer functions over several files, some of them broken.

Each subtask is one broken function, which may call the broken function before it. The hidden tests'
expected values never enter the sandbox: it gets the inputs, and its outputs are compared outside.

The ``repr`` of an ``Outline`` decides whether it is held out. So renaming that class or its fields
would change the tasks, as would any change to the order of the random draws.
"""

import json
import operator
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from fedrobust.agents.environments.base import pick
from fedrobust.agents.environments.coding.challenge import (
    RESULTS_MARK,
    Challenge,
    Files,
    Fix,
    Outcomes,
    reported_json,
    reported_outcomes,
)
from fedrobust.agents.environments.sandbox import Sandbox

LAYOUTS = ("", "app/", "src/core/")
"""The folders in which a repository's modules may lie."""
TODO_FILE = "TODO.md"

_TEST_FILE = "tests/test_all.py"
_NOUNS_BY_DOMAIN = {
    "shop": "price tax fee cart stock order bill sale bonus credit debt gift refund rent tip cost",
    "weather": "rain wind heat snow frost cloud storm fog tide dew mist sun ice hail flood chill",
    "games": "score level life speed ammo gold mana turn rank combo shield hit luck card dice map",
}
_ADJECTIVES = (  # noqa: SIM905
    "base net next old new high low late early extra daily weekly local final first last full "
    "half main mean raw safe top true"
).split()
_BUGS = ("constant", "operator", "missing")
_MAX_CHAIN_LENGTH = 3
"""The most broken functions that call one another in a chain."""
_MAX_INSTRUCTIONS_IN_GOAL = 3
"""With more subtasks, the instructions are in ``TODO_FILE``."""

_RUN_TESTS_SCRIPT = f"""
import json, runpy, sys
outcomes = {{}}
for name, test in runpy.run_path(sys.argv[1]).items():
    if name.startswith("test_"):
        try:
            outcomes[name] = test() and None
        except Exception as error:
            outcomes[name] = f"{{type(error).__name__}} {{error}}".strip()
print({RESULTS_MARK!r} + json.dumps(outcomes))
"""
"""Runs a file's test functions, in a tenth of the time that pytest takes to start."""

_CALL_FUNCTIONS_SCRIPT = f"""
import importlib, json, sys
def value(module, name, x):
    try:
        result = getattr(importlib.import_module(module), name)(x)
    except Exception:
        return None
    return result if type(result) is int else None
calls, inputs = json.loads(sys.argv[1])
print({RESULTS_MARK!r} + json.dumps([[value(*call, x) for x in inputs] for call in calls]))
"""
"""Calls each function on each input, and reports the results that are plain integers."""


class Operation(NamedTuple):
    """An operation on two integers: its templates in code and in words, and its function."""

    code: str
    words: str
    apply: Callable[[int, int], int]


_OPERATIONS = {
    "add": Operation("{} + {}", "{} plus {}", operator.add),
    "subtract": Operation("{} - {}", "{} minus {}", operator.sub),
    "multiply": Operation("{} * {}", "{} times {}", operator.mul),
    "modulo": Operation("{} % {}", "{} modulo {}", operator.mod),
    "max": Operation("max({}, {})", "the larger of {} and {}", max),
    "min": Operation("min({}, {})", "the smaller of {} and {}", min),
}

Terms = tuple[tuple[str, int], ...]
"""What a function does to its input, in order: each operation's name, with its constant."""


class Outline(NamedTuple):
    """The structure of one subtask, without its names and constants."""

    operations: tuple[str, ...]
    bug: str
    dependent: bool
    """Whether the function calls the previous subtask's function."""
    place: int
    """How many correct functions come before it in its file."""


@dataclass(frozen=True)
class Function:
    """A generated function of one integer. It is broken if its terms are not the correct ones."""

    name: str
    path: str
    correct_terms: Terms
    written_terms: Terms | None
    """The terms in the code that the agent is given. None if the body is missing."""
    callee: "Function | None" = None
    """A function that is applied to the input first."""

    @property
    def module(self) -> str:
        return self.path.removesuffix(".py").replace("/", ".")

    @property
    def is_broken(self) -> bool:
        return self.written_terms != self.correct_terms

    def value(self, x: int, unmended: int = 0) -> int | None:
        """The result for ``x``, or None if a body that it needs is missing.

        The outermost ``unmended`` functions of the chain of calls use their written terms, and the
        others their correct terms.
        """
        result = self.callee.value(x, unmended - 1) if self.callee else x
        terms = self.written_terms if unmended > 0 else self.correct_terms
        if terms is None or result is None:
            return None
        for name, constant in terms:
            result = _OPERATIONS[name].apply(result, constant)
        return result

    def expression(self, terms: Terms, *, in_words: bool = False) -> str:
        """Spell ``terms`` out, as in "(x + 2) * 3" or "(x plus 2) times 3"."""
        text = f"{self.callee.name}(x)" if self.callee else "x"
        for index, (name, constant) in enumerate(terms):
            template = _OPERATIONS[name].words if in_words else _OPERATIONS[name].code
            text = template.format(text if index == 0 else f"({text})", constant)
        return text

    def body(self, terms: Terms | None) -> str:
        return "pass" if terms is None else f"return {self.expression(terms)}"


@dataclass(frozen=True)
class GeneratedChallenge(Challenge):
    """A task in a generated repository."""

    functions: Sequence[Function]
    hidden_inputs: Sequence[int]
    sandbox: Sandbox

    def test(self, files: Files) -> Outcomes | str:
        return reported_outcomes(self.sandbox.run(files, "-c", _RUN_TESTS_SCRIPT, _TEST_FILE))

    def judge(self, files: Files) -> dict[str, float]:
        """A mended function earns its reward only if all that were correct still are."""
        calls = [(function.module, function.name) for function in self.functions]
        job = json.dumps([calls, self.hidden_inputs])
        report = reported_json(self.sandbox.run(files, "-c", _CALL_FUNCTIONS_SCRIPT, job))
        outputs_by_function = report if isinstance(report, list) else []
        passed = {
            function.name
            for function, outputs in zip(self.functions, outputs_by_function, strict=False)
            if outputs == [function.value(x) for x in self.hidden_inputs]
        }
        others_intact = all(
            function.name in passed for function in self.functions if not function.is_broken
        )
        return {fix.function: float(others_intact and fix.function in passed) for fix in self.fixes}


def draw_outline(rng: np.random.Generator, difficulty: int, index: int) -> Outline:
    """Draw the structure of subtask number ``index``, which counts from 0."""
    operations = tuple(_draw_operation(rng) for _ in range((difficulty + 1) // 2))
    bug = pick(rng, _BUGS)
    if index % _MAX_CHAIN_LENGTH == 0:
        dependent = False
    elif index == 1:
        dependent = True
    else:
        dependent = rng.random() < 0.5
    place = int(rng.integers(difficulty + 1))
    return Outline(operations, bug, dependent, place)


def generate(
    rng: np.random.Generator,
    outlines: Sequence[Outline],
    difficulty: int,
    domain: str,
    folder: str,
    sandbox: Sandbox,
) -> GeneratedChallenge:
    """Generate a repository with one broken function for each outline.

    Each broken function has a file of its own, which it shares with ``difficulty`` correct
    functions. One more file has only correct functions.
    """
    nouns = _NOUNS_BY_DOMAIN[domain].split()
    compounds = [f"{adjective}_{noun}" for adjective in _ADJECTIVES for noun in nouns]
    name_count = (len(outlines) + 1) * (difficulty + 1)
    function_names = _distinct_names(rng, compounds, name_count)
    file_names = _distinct_names(rng, nouns, name_count)
    hidden_inputs = [*rng.integers(-40, 0, 3).tolist(), *rng.integers(0, 400, 13).tolist()]

    files = {}
    functions: list[Function] = []
    broken: list[Function] = []
    for outline in (*outlines, None):
        path = f"{folder}{next(file_names)}.py"
        in_file = [_correct_function(rng, next(function_names), path) for _ in range(difficulty)]
        if outline is not None:
            callee = broken[-1] if outline.dependent else None
            name = next(function_names)
            broken.append(_broken_function(rng, name, path, outline, callee, hidden_inputs))
            in_file.insert(outline.place, broken[-1])
        files[path] = _source_code(in_file)
        functions += in_file
    files[_TEST_FILE] = "\n".join(_visible_test(rng, function) for function in broken)

    goal = "\n".join(_instruction(function, difficulty) for function in broken)
    if len(broken) > _MAX_INSTRUCTIONS_IN_GOAL:
        files[TODO_FILE] = f"{goal}\n"
        goal = f"Do what each of the {len(broken)} lines of {TODO_FILE} says."
    fixes = [_fix(function, files[function.path]) for function in broken]
    return GeneratedChallenge(goal, files, fixes, functions, hidden_inputs, sandbox)


def _distinct_names(rng: np.random.Generator, words: Sequence[str], count: int) -> Iterator[str]:
    """``count`` names from the shuffled ``words``, which are reused with a number if too few."""
    shuffled = [words[index] for index in rng.permutation(len(words))]
    names = []
    for number in range(count):
        reuse, index = divmod(number, len(shuffled))
        names.append(f"{shuffled[index]}{reuse}" if reuse else shuffled[index])
    return iter(names)


def _draw_operation(rng: np.random.Generator) -> str:
    return pick(rng, list(_OPERATIONS))


def _draw_constant(rng: np.random.Generator) -> int:
    return int(rng.integers(2, 100))


def _correct_function(rng: np.random.Generator, name: str, path: str) -> Function:
    terms = ((_draw_operation(rng), _draw_constant(rng)),)
    return Function(name, path, terms, terms)


def _broken_function(
    rng: np.random.Generator,
    name: str,
    path: str,
    outline: Outline,
    callee: Function | None,
    hidden_inputs: Sequence[int],
) -> Function:
    """Draw constants until the hidden inputs show the bug, whichever callees have been mended."""
    bug = outline.bug
    while True:
        correct = tuple((operation, _draw_constant(rng)) for operation in outline.operations)
        last_operation, last_constant = correct[-1]
        written_by_bug = {
            "constant": (*correct[:-1], (last_operation, _draw_constant(rng))),
            "operator": (*correct[:-1], (_draw_operation(rng), last_constant)),
            "missing": None,
        }
        function = Function(name, path, correct, written_by_bug[bug], callee)
        if _bug_always_shows(function, hidden_inputs):
            return function
        # Some chains hide any wrong constant, such as max(min(x, 2), …). A missing body shows.
        if rng.random() < 0.02:
            bug = "missing"


def _bug_always_shows(function: Function, inputs: Sequence[int]) -> bool:
    for unmended in range(1, _MAX_CHAIN_LENGTH + 1):
        if all(function.value(x, unmended) == function.value(x) for x in inputs):
            return False
    return True


def _source_code(functions: Sequence[Function]) -> str:
    callees = [function.callee for function in functions if function.callee]
    imports = [f"from {callee.module} import {callee.name}\n" for callee in callees]
    definitions = [
        f"def {function.name}(x):\n    {function.body(function.written_terms)}\n"
        for function in functions
    ]
    return "\n".join(imports + definitions)


def _visible_test(rng: np.random.Generator, function: Function) -> str:
    """Write a test on one input that is not hidden. Of two, prefer one that shows the bug."""
    candidates = [int(rng.integers(400, 500)), -41]
    revealing = [x for x in candidates if function.value(x, unmended=1) != function.value(x)]
    x = revealing[0] if revealing else candidates[0]
    return (
        f"def test_{function.name}():\n    from {function.module} import {function.name}\n"
        f"    assert {function.name}({x}) == {function.value(x)}\n"
    )


def _instruction(function: Function, difficulty: int) -> str:
    """At difficulty 1, name the file and give the code. Above that, give only words."""
    expression = function.expression(function.correct_terms, in_words=difficulty != 1)
    location = f" in {function.path}" if difficulty == 1 else ""
    return f"Make {function.name}(x){location} return {expression}."


def _fix(function: Function, source: str) -> Fix:
    line = source.split("\n").index(f"def {function.name}(x):") + 1
    old, new = function.body(function.written_terms), function.body(function.correct_terms)
    return Fix(function.name, function.path, old, new, line)
