"""``Environment``: the base class that gives an agent its tasks, tools and rewards.

An episode calls ``reset`` for the goal, ``step`` for each tool call, and ``rewards`` at the end.
"""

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

Script = Generator[Call | str, str, None]
"""A generator that yields each tool call, or answer in words, and is sent what came of it."""

Difficulty = Annotated[int, Field(ge=1, le=5)]
Length = Annotated[int, Field(ge=1, le=200)]
Flakiness = Annotated[float, Field(ge=0, le=0.9)]

_MAX_RESULT_CHARACTERS = 4000
_MAX_NOTE_CHARACTERS = 1000
_HELD_OUT_ONE_IN = 4
_MAX_SHAPE_DRAWS = 2000
_DELAY_SIGMA = 1.5
_NO_LIMIT = 1 << 63

_INSTANCE_ATTRIBUTES = ("state", "done", "task", "level", "steps", "shapes", "material", "held_out")
"""A tool with one of these names would be hidden by the attribute."""


@dataclass(kw_only=True, config=ConfigDict(extra="forbid"))
class Environment:
    """Override :meth:`begin` and :meth:`verify`, and mark some methods with ``@tool``.

    A task follows from its number and the options alone. Keep all that the agent changes in
    ``self.state``, as plain JSON, so that an episode can be stopped and resumed.
    """

    seed: Annotated[int, Field(ge=0)] = 0
    """Decides which tasks there are."""
    volume: Annotated[int, Field(ge=1)] | None = None
    """How many different training tasks there are before they repeat."""
    diversity: Annotated[int, Field(ge=1)] | None = None
    """At most how many shapes the training tasks have. See :meth:`structure`."""
    difficulty: Difficulty = 1
    """The default difficulty. The current task's is ``self.level``."""
    length: Length = 1
    """The number of subtasks in an episode."""
    offer: Annotated[list[str], Field(min_length=1)] | None = None
    """The names of the tools that the agent may call. By default, all."""
    flakiness: Flakiness = 0.0
    """The chance that a call finds its tool busy, and must be made again."""
    delay: Annotated[float, Field(ge=0, le=60)] = 0.0
    """The median delay of a call, in seconds."""
    feedback: Literal["final", "subtask"] = "final"
    """With "subtask", tools say which subtasks are right, and each subtask earns its share."""

    essential: ClassVar[tuple[str, ...]] = ()
    """The tools that ``offer`` must include."""

    def __post_init__(self) -> None:
        all_tools = tools_of(type(self))
        self._check_tool_names(all_tools)
        offered = self.offer or all_tools
        self._tools = {name: tool for name, tool in all_tools.items() if name in offered}
        self.state: dict[str, Any] = {}
        self.done = False
        """A tool sets this to end the episode."""
        self.material = ""
        """Identifies what ``load`` has read, so that a job is not resumed on different files. It is
        empty until then."""

    # Methods that a subclass overrides

    def load(self) -> None:
        """Read whatever all tasks share, or raise ``InputError``.

        This is called often, so it should return at once after the first time.
        """

    def begin(self, rng: np.random.Generator) -> str:
        """Set a task up from ``rng`` and ``self.level``, and return its goal."""
        raise NotImplementedError

    def verify(self) -> Mapping[str, float]:
        """Return each subtask's reward, from 0 to 1. The agent never sees it."""
        raise NotImplementedError

    def expert(self) -> Script:
        """Yield calls that solve the task. They may depend on results, not on ``self.state``.

        This scripted solver is the *expert*. If there is one, an agent starts from its episodes.
        """
        raise InputError(f"{type(self).__name__} has no expert. Choose another policy.")

    @property
    def has_expert(self) -> bool:
        return type(self).expert is not Environment.expert

    def hear(self, text: str) -> str | None:
        """Take a turn that calls no tool. Return the next request, or None to end the episode."""
        return None

    def kind(self, subtask: int | None = None) -> str:
        """The kind of a subtask, or of the one under way. A team gives each kind to its best."""
        return ""

    def cheat(self) -> Script:
        """Yield calls that try for the reward without the work, to show that they earn nothing."""
        yield from ()

    def steps_needed(self) -> int:
        """The most turns that a task should take. An episode is allowed 1.5 times as many."""
        return 40 * self.length

    # A helper for ``begin``

    def structure(self, draw: Callable[[np.random.Generator], T]) -> T:
        """Draw the shape of a subtask, which is its structure without its names and numbers.

        A quarter of all shapes are held out, by a hash of their ``repr``. ``draw`` is called until
        it gives a shape on the current task's side, so no shape is both held out and trained on.
        """
        for _ in range(_MAX_SHAPE_DRAWS):
            shape = draw(self._shape_rng)
            if is_held_out(repr(shape)) == self.held_out:
                self.shapes.append(repr(shape))
                return shape
        side = "hold out" if self.held_out else "train on"
        raise InputError(f"{type(self).__name__} has too few different tasks to {side}. Add some.")

    # Methods that an episode calls

    def reset(self, task: int = 0, *, held_out: bool = False, difficulty: int | None = None) -> str:
        """Begin task number ``task``, and return its goal."""
        self.load()
        self.task = task
        self.held_out = held_out
        self.level = difficulty or self.difficulty
        self.state = {}
        self.done = False
        self.steps = 0
        self.shapes: list[str] = []

        # ``volume`` and ``diversity`` make training tasks repeat, but never held-out ones.
        if held_out:
            self._task_number = shape_number = task
        else:
            self._task_number = task % (self.volume or _NO_LIMIT)
            shape_number = self._task_number % (self.diversity or _NO_LIMIT)
        self._shape_rng = seeds.generator(
            self.seed, "structure", shape_number, self.level, held_out
        )
        task_rng = seeds.generator(self.seed, "task", self._task_number, self.level, held_out)

        goal = self.begin(task_rng)
        if not (isinstance(goal, str) and goal.strip()):
            raise InputError(f"{type(self).__name__}.begin must return the goal, as text.")
        return goal

    def tools(self) -> list[dict[str, Any]]:
        """The JSON schemas of the tools on offer."""
        return [tool.schema() for tool in self._tools.values()]

    def step(self, name: str, arguments: object) -> str:
        """Call a tool, and return its result. An agent's mistake comes back as an error text."""
        if self._pause():
            return BUSY
        try:
            result = self._call(name, arguments)
        except ToolError as error:
            result = f"{ERROR}{error}"
        excess = len(result) - _MAX_RESULT_CHARACTERS
        if excess > 0:
            result = f"{result[:_MAX_RESULT_CHARACTERS]}\n[{excess:,} more characters]"
        return result.encode(errors="replace").decode()  # replaces lone surrogates

    def _pause(self) -> bool:
        """Count a step, and wait for its ``delay``. Returns whether the tool is busy."""
        self.steps += 1
        if not (self.delay or self.flakiness):
            return False
        rng = seeds.generator(self.seed, "step", self.task, self.steps)
        time.sleep(self.delay * math.exp(_DELAY_SIGMA * rng.standard_normal()))
        return rng.random() < self.flakiness

    def _call(self, name: str, arguments: object) -> str:
        valid_arguments = self._tool(name).validate(arguments)
        return str(getattr(self, name)(**valid_arguments))

    def rewards(self) -> dict[str, float]:
        """Call :meth:`verify`, and check that it returns rewards from 0 to 1."""
        rewards = self.verify()
        is_mapping = isinstance(rewards, Mapping)
        if not (is_mapping and rewards and all(0 <= value <= 1 for value in rewards.values())):
            raise InputError(
                f"{type(self).__name__}.verify gave {quote(rewards)}. Return each subtask's name "
                "with a reward from 0 to 1."
            )
        return {str(name): float(value) for name, value in rewards.items()}

    def reward(self, subtasks: Mapping[str, float]) -> float:
        """The episode's reward: the subtasks' mean with ``feedback="subtask"``, else the lowest."""
        values = list(subtasks.values()) or [0.0]
        return float(sum(values) / len(values) if self.feedback == "subtask" else min(values))

    def snapshot(self) -> dict[str, Any]:
        """The current task and its state, as plain JSON for :meth:`restore`."""
        return {
            "task": self.task,
            "held_out": self.held_out,
            "difficulty": self.level,
            "steps": self.steps,
            "done": self.done,
            "state": copy.deepcopy(self.state),
        }

    def restore(self, snapshot: Mapping[str, Any]) -> None:
        """Make a snapshot's task again, and go on from its state."""
        self.reset(
            snapshot["task"], held_out=snapshot["held_out"], difficulty=snapshot["difficulty"]
        )
        self.steps = snapshot["steps"]
        self.done = snapshot["done"]
        self.state = copy.deepcopy(snapshot["state"])

    def twin(self) -> Self:
        """A shallow copy, for a concurrent episode. It shares what ``load`` has read."""
        self.load()
        return copy.copy(self)

    def offers(self, name: str) -> bool:
        """Whether a tool that a script calls is on offer. An unknown tool is an error."""
        if name in self._tools:
            return True
        all_tools = tools_of(type(self))
        if name not in all_tools:
            raise InputError(
                f"A script calls the unknown tool {quote(name)}. {suggest(name, all_tools)}"
            )
        return False

    # Tools that every environment has. They store nothing: ``agents.context.Context`` reads their
    # text from the calls, and keeps it in view when older steps no longer fit.

    @tool
    def plan(self, text: Annotated[str, Field(max_length=_MAX_NOTE_CHARACTERS)]) -> str:
        """Replace your plan. It stays in view."""
        return "Planned."

    @tool
    def note(self, text: Annotated[str, Field(max_length=_MAX_NOTE_CHARACTERS)]) -> str:
        """Write a note. The latest notes stay in view."""
        return "Noted."

    def _tool(self, name: str) -> Tool:
        if name == CUT:
            raise ToolError("your turn hit its length limit, so nothing was done. Write less.")
        if name not in self._tools:
            raise ToolError(f"there is no tool {quote(name)}. {suggest(name, self._tools)}")
        return self._tools[name]

    def _check_tool_names(self, all_tools: Mapping[str, Tool]) -> None:
        """Refuse a tool with a reserved name, and an ``offer`` with too many or too few names."""
        reserved = {*vars(Environment), *_INSTANCE_ATTRIBUTES} - {"plan", "note"}
        clashing = reserved.intersection(all_tools)
        if clashing:
            raise InputError(
                f"A tool cannot be called {min(clashing)!r}, which Environment uses. Rename it."
            )
        if self.offer is None:
            return
        unknown = set(self.offer) - set(all_tools)
        if unknown:
            name = min(unknown)
            raise InputError(f"offer: there is no tool {quote(name)}. {suggest(name, all_tools)}")
        missing = set(self.essential) - set(self.offer)
        if missing:
            raise InputError(f"offer: no task can be done without {min(missing)!r}. Add it.")


def is_held_out(shape: str) -> bool:
    """Whether ``shape`` is among the quarter of all shapes that are never trained on."""
    return seeds.derive("held out", shape) % _HELD_OUT_ONE_IN == 0


def pick(rng: np.random.Generator, choices: Sequence[T]) -> T:
    """Draw one of ``choices``. Unlike ``rng.choice``, this keeps its Python type."""
    return choices[int(rng.integers(len(choices)))]
