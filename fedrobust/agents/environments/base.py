"""``Environment``: the base class of tasks, tools and rewards for an agent."""

import copy
import math
import time
from collections.abc import Callable, Generator, Mapping, Sequence
from typing import Annotated, Any, ClassVar, Literal, Self, TypeVar

import numpy as np
from pydantic import ConfigDict, Field
from pydantic.dataclasses import dataclass

from fedrobust import seeds
from fedrobust.agents.environments.tools import (
    BUSY,
    CUT,
    ERROR,
    Call,
    Tool,
    ToolError,
    tool,
    tools_of,
)
from fedrobust.errors import InputError, quote, suggest

T = TypeVar("T")

Script = Generator[Call, str, None]
"""It yields each call, and is sent the result."""

Difficulty = Annotated[int, Field(ge=1, le=5)]
Length = Annotated[int, Field(ge=1, le=200)]
Flakiness = Annotated[float, Field(ge=0, le=0.9)]

MOST_RESULT = 4000
"""Characters of a tool's result."""

_ATTRIBUTES = ("state", "done", "task", "level", "steps", "shapes", "material", "held_out")
_MOST_NOTE = 1000
_HELD_OUT_ONE_IN = 4
_MOST_DRAWS = 2000
_DELAY_SIGMA = 1.5


@dataclass(kw_only=True, config=ConfigDict(extra="forbid"))
class Environment:
    """Override :meth:`begin` and :meth:`verify`, and mark some methods with ``@tool``.

    A task follows from its number alone. Keep all that the agent changes in ``self.state``, as
    plain JSON, and an episode can be stopped and resumed.
    """

    seed: Annotated[int, Field(ge=0)] = 0
    volume: Annotated[int, Field(ge=1)] | None = None
    diversity: Annotated[int, Field(ge=1)] | None = None
    difficulty: Difficulty = 1
    length: Length = 1
    offer: Annotated[list[str], Field(min_length=1)] | None = None
    flakiness: Flakiness = 0.0
    delay: Annotated[float, Field(ge=0, le=60)] = 0.0
    feedback: Literal["final", "subtask"] = "final"

    essential: ClassVar[tuple[str, ...]] = ()
    """Tools that ``offer`` must include."""

    def __post_init__(self) -> None:
        known = tools_of(type(self))
        for name in sorted(known.keys() & {*vars(Environment), *_ATTRIBUTES} - {"plan", "note"}):
            raise InputError(
                f"A tool cannot be called {name!r}, which Environment uses. Rename it."
            )
        for name in sorted(set(self.offer or ()) - known.keys()):
            raise InputError(f"offer: there is no tool {quote(name)}. {suggest(name, known)}")
        if self.offer is not None and (missing := set(self.essential) - set(self.offer)):
            raise InputError(f"offer: no task can be done without {min(missing)!r}. Add it.")
        self._tools = {n: each for n, each in known.items() if n in (self.offer or known)}
        self.state: dict[str, Any] = {}
        self.done = False
        self.material = ""
        """A hash of what ``load`` has read, so that a job is not resumed on other material."""

    # What a subclass gives.

    def load(self) -> None:
        """Read, once, whatever all tasks share. Raise ``InputError`` if that is not possible."""

    def begin(self, rng: np.random.Generator) -> str:
        """Set a task up from ``rng`` and ``self.level``, and return its goal."""
        raise NotImplementedError

    def verify(self) -> Mapping[str, float]:
        """Each subtask's reward, from 0 to 1. The agent never sees it."""
        raise NotImplementedError

    def expert(self) -> Script:
        """Calls that solve the task. They may depend on results, but not on ``self.state``."""
        raise InputError(f"{type(self).__name__} has no expert. Choose another policy.")

    def cheat(self) -> Script:
        """Calls that try for the reward without doing the task, to show that they earn nothing."""
        yield from ()

    def steps_needed(self) -> int:
        """The most that a task should take. An episode gets half as many again."""
        return 40 * self.length

    def structure(self, draw: Callable[[np.random.Generator], T]) -> T:
        """A subtask's shape, from ``draw``. No shape is both held out and trained on.

        A shape is told by its ``repr``, and a quarter of them are held out.
        """
        for _ in range(_MOST_DRAWS):
            if is_held_out(repr(shape := draw(self._shaping))) == self.held_out:
                self.shapes.append(repr(shape))
                return shape
        side = "hold out" if self.held_out else "train on"
        raise InputError(f"{type(self).__name__} has too few kinds of task to {side}. Add some.")

    # What runs it.

    def reset(self, task: int = 0, *, held_out: bool = False, difficulty: int | None = None) -> str:
        """Begin task number ``task``, and return its goal."""
        self.load()
        self.task, self.held_out, self.level = task, held_out, difficulty or self.difficulty
        self._number = task if held_out else task % (self.volume or 1 << 63)
        self.state, self.done, self.steps, self.shapes = {}, False, 0, list[str]()
        stream = self._number if held_out else self._number % (self.diversity or 1 << 63)
        self._shaping = seeds.generator(self.seed, "structure", stream, self.level, held_out)
        goal = self.begin(seeds.generator(self.seed, "task", self._number, self.level, held_out))
        if not (isinstance(goal, str) and goal.strip()):
            raise InputError(f"{type(self).__name__}.begin must return the goal, as text.")
        return goal

    def tools(self) -> list[dict[str, Any]]:
        """The JSON schemas of the tools on offer."""
        return [each.schema() for each in self._tools.values()]

    def step(self, name: str, arguments: object) -> str:
        """Call a tool. Whatever the agent got wrong comes back as text."""
        self.steps += 1
        if self.delay or self.flakiness:
            rng = seeds.generator(self.seed, "step", self.task, self.steps)
            time.sleep(self.delay * math.exp(_DELAY_SIGMA * rng.standard_normal()))
            if rng.random() < self.flakiness:
                return BUSY
        try:
            checked = self._tool(name).checked(arguments)
            result = str(getattr(self, name)(**checked))
        except ToolError as error:
            result = f"{ERROR}{error}"
        cut = f"\n[{len(result) - MOST_RESULT:,} more characters]" * (len(result) > MOST_RESULT)
        return (result[:MOST_RESULT] + cut).encode(errors="replace").decode()

    def rewards(self) -> dict[str, float]:
        """What :meth:`verify` says, checked."""
        found = self.verify()
        if not (isinstance(found, Mapping) and found and all(0 <= v <= 1 for v in found.values())):
            raise InputError(
                f"{type(self).__name__}.verify gave {quote(found)}. Return each subtask's name "
                "with a reward from 0 to 1."
            )
        return {str(name): float(value) for name, value in found.items()}

    def reward(self, subtasks: Mapping[str, float]) -> float:
        """The subtasks' mean with ``feedback = "subtask"``, and otherwise their least."""
        values = list(subtasks.values()) or [0.0]
        return float(sum(values) / len(values) if self.feedback == "subtask" else min(values))

    def snapshot(self) -> dict[str, Any]:
        """Plain JSON, from which :meth:`restore` goes on."""
        task = {"task": self.task, "held_out": self.held_out, "difficulty": self.level}
        return task | {"steps": self.steps, "done": self.done, "state": copy.deepcopy(self.state)}

    def restore(self, snapshot: Mapping[str, Any]) -> None:
        task, held_out = snapshot["task"], snapshot["held_out"]
        self.reset(task, held_out=held_out, difficulty=snapshot["difficulty"])
        self.steps, self.done = snapshot["steps"], snapshot["done"]
        self.state = copy.deepcopy(snapshot["state"])

    def twin(self) -> Self:
        """Another, for another episode at the same time. What ``load`` has read is shared."""
        self.load()
        return copy.copy(self)

    def offers(self, name: str) -> bool:
        """For a script, which may not name a tool that does not exist."""
        if name not in self._tools and name not in (known := tools_of(type(self))):
            raise InputError(
                f"A script calls the unknown tool {quote(name)}. {suggest(name, known)}"
            )
        return name in self._tools

    # These two only mark text. The episode keeps it in view when older steps no longer fit.

    @tool
    def plan(self, text: Annotated[str, Field(max_length=_MOST_NOTE)]) -> str:
        """Replace your plan. It stays in view."""
        return "Planned."

    @tool
    def note(self, text: Annotated[str, Field(max_length=_MOST_NOTE)]) -> str:
        """Write a note. The latest notes stay in view."""
        return "Noted."

    def _tool(self, name: str) -> Tool:
        if name == CUT:
            raise ToolError("your turn hit its length limit, so nothing was done. Write less.")
        if name not in self._tools:
            raise ToolError(f"there is no tool {quote(name)}. {suggest(name, self._tools)}")
        return self._tools[name]


def is_held_out(shape: str) -> bool:
    return seeds.derive("held out", shape) % _HELD_OUT_ONE_IN == 0


def pick(rng: np.random.Generator, choices: Sequence[T]) -> T:
    return choices[int(rng.integers(len(choices)))]
