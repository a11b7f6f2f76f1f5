"""Make coding tasks from a HumanEval file (Chen et al., 2021, https://arxiv.org/abs/2107.03374).

The agent's code never shares a process with the hidden tests. Judging takes three sandbox runs:

1. The tests run on the reference solution, to record the inputs that they use.
2. The agent's function runs on those inputs.
3. The tests run again, on the outputs that it gave.
"""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from pydantic import BaseModel, Field, ValidationError

from fedrobust.agents.environments.coding.challenge import (
    RESULTS_MARK,
    Challenge,
    Files,
    Fix,
    Outcomes,
    reported_json,
    reported_outcomes,
)
from fedrobust.agents.environments.sandbox import RunResult, Sandbox
from fedrobust.data.reader import read_samples
from fedrobust.errors import InputError

_SOLUTION_FILE = "solution.py"
_STUB = "    raise NotImplementedError\n"

# The scripts for the three runs. Values pass between them as their ``repr``.
_PRELUDE = """
import ast, json, random, runpy
job = json.load(open("job.json"))
"""
_RECORD_INPUTS_SCRIPT = f"""{_PRELUDE}
module = runpy.run_path("tests.py")
calls = []
def recording(*arguments):
    calls.append(repr(arguments))
    return module[job["function"]](*arguments)
random.seed(0)
module["check"](recording)
print({RESULTS_MARK!r} + json.dumps(calls))
"""
_COMPUTE_OUTPUTS_SCRIPT = f"""{_PRELUDE}
function = runpy.run_path({_SOLUTION_FILE!r})[job["function"]]
def output_for(arguments):
    value = function(*ast.literal_eval(arguments))
    return repr(dict(value) if isinstance(value, dict) else value)
print({RESULTS_MARK!r} + json.dumps([output_for(arguments) for arguments in job["inputs"]]))
"""
_CHECK_OUTPUTS_SCRIPT = f"""{_PRELUDE}
outputs = iter([ast.literal_eval(output) for output in job["outputs"]])
check = runpy.run_path("tests.py")["check"]
random.seed(0)
check(lambda *_: next(outputs))
"""

_RUN_EXAMPLES_SCRIPT = f"""
import doctest, json, solution
outcomes = {{}}
for test in doctest.DocTestFinder().find(solution):
    for number, example in enumerate(list(test.examples), 1):
        test.examples = [example]
        failed = doctest.DocTestRunner().run(test, out=lambda _: None, clear_globs=False).failed
        outcomes[f"{{test.name}} {{number}}"] = example.source.strip() if failed else None
print({RESULTS_MARK!r} + json.dumps(outcomes))
"""
"""Runs the examples in the solution's docstrings, one at a time."""


class Problem(BaseModel):
    """One row of a HumanEval file.

    Its ``repr`` decides whether it is held out, so the names of the class and its fields must stay.
    """

    prompt: str
    canonical_solution: str
    test: str
    entry_point: str = Field(pattern=r"^\w+$")

    @property
    def reference_solution(self) -> str:
        return self.prompt + self.canonical_solution


@dataclass(frozen=True)
class Exercise(Challenge):
    """The task of solving one HumanEval problem."""

    problem: Problem
    sandbox: Sandbox

    def test(self, files: Files) -> Outcomes | str:
        """Run the docstring's examples, leaving out those that the reference solution fails."""
        reference = {_SOLUTION_FILE: self.problem.reference_solution}
        reference_run = self.sandbox.run(reference, "-c", _RUN_EXAMPLES_SCRIPT)
        reference_outcomes = reported_json(reference_run) or {}
        valid_examples = [name for name, failure in reference_outcomes.items() if failure is None]
        if not valid_examples:
            return "This exercise has no tests that you can see."
        outcomes = reported_outcomes(self.sandbox.run(files, "-c", _RUN_EXAMPLES_SCRIPT))
        if isinstance(outcomes, str):
            return outcomes
        return {name: outcomes.get(name, "missing") for name in valid_examples}

    def judge(self, files: Files) -> dict[str, float]:
        name = self.problem.entry_point
        tests = {"tests.py": f"{self.problem.reference_solution}\n{self.problem.test}"}
        inputs = reported_json(self._run(_RECORD_INPUTS_SCRIPT, tests, function=name))
        outputs = reported_json(
            self._run(_COMPUTE_OUTPUTS_SCRIPT, files, function=name, inputs=inputs)
        )
        if not outputs:
            return {name: 0.0}
        check = self._run(_CHECK_OUTPUTS_SCRIPT, tests, outputs=outputs)
        return {name: float(check.code == 0)}

    def _run(self, script: str, files: Files, **job: Any) -> RunResult:
        return self.sandbox.run({**files, "job.json": json.dumps(job)}, "-c", script)


def read_problems(path: str) -> Sequence[Problem]:
    """Read a HumanEval file, or raise an ``InputError`` that names its first bad row."""
    if not path.lower().removesuffix(".gz").endswith((".jsonl", ".json", ".parquet")):
        raise InputError(
            f"{path} is neither a repository's folder nor a HumanEval file. Check the path."
        )
    problems = []
    for number, row in enumerate(read_samples(path), 1):
        try:
            problems.append(Problem.model_validate(row.columns))
        except ValidationError as error:
            column = error.errors()[0]["loc"][0]
            raise InputError(
                f"{path}, row {number}: {column!r} is missing or wrong. Name a HumanEval file, "
                "with prompt, canonical_solution, test and entry_point."
            ) from None
    return problems


def make_exercise(problem: Problem, sandbox: Sandbox) -> Exercise:
    """Make a task whose one file has the problem's prompt, with a stub for the body."""
    name = problem.entry_point
    goal = f"Write the body of {name} in {_SOLUTION_FILE}, as its docstring says."
    stub_line = problem.prompt.count("\n") + 1
    fix = Fix(name, _SOLUTION_FILE, _STUB, problem.canonical_solution, stub_line)
    return Exercise(goal, {_SOLUTION_FILE: problem.prompt + _STUB}, [fix], problem, sandbox)
