"""Wrap an environment for TRL's ``GRPOTrainer(environment_factory=...)``.

TRL takes a class. It treats every public method but ``reset`` and ``get_reward`` as a tool, and
describes the tool from the method's signature and docstring, which must list each argument.
"""

import inspect
import itertools
import warnings
from collections.abc import Callable
from typing import Any, get_type_hints

from fedrobust.agents.environments.base import Environment
from fedrobust.agents.environments.named import EnvironmentLike, environment
from fedrobust.agents.environments.outside import OpenEnv
from fedrobust.agents.environments.questions import Questions
from fedrobust.errors import InputError

_NO_TASK_COLUMN = (
    "The data set has no `task` column, so the episodes of a group get different tasks, and their "
    "advantages mean nothing. Give train_dataset=Dataset.from_dict({'task': range(1000)})."
)


def trl_factory(like: EnvironmentLike) -> type:
    """Return a class that TRL can use as its ``environment_factory``.

    The data set's ``task`` column picks each episode's task. Without one, tasks are taken in turn.
    """
    prototype = environment(like)
    if isinstance(prototype, Questions | OpenEnv):
        raise InputError("TRL takes this kind of environment as it is. Give it no factory of ours.")
    task_numbers = itertools.count()

    class TrlEnvironment:
        def __init__(self) -> None:
            self._environment = prototype.twin()

        def reset(self, task: int | None = None, held_out: bool = False, **row: Any) -> str:
            if task is None:
                if "prompt" in row:  # the caller is a trainer, which passes a row of its data set
                    warnings.warn(_NO_TASK_COLUMN, stacklevel=2)
                task = next(task_numbers)
            return self._environment.reset(task, held_out=held_out)

        def get_reward(self) -> float:
            return self._environment.reward(self._environment.rewards())

    for schema in prototype.tools():
        function = schema["function"]
        setattr(TrlEnvironment, function["name"], _tool_method(prototype, function))
    TrlEnvironment.__name__ = type(prototype).__name__
    return TrlEnvironment


def _tool_method(prototype: Environment, function: dict[str, Any]) -> Callable[..., str]:
    """Make a method that calls one tool, with the signature and the docstring that TRL reads."""
    name = function["name"]
    original = getattr(type(prototype), name)

    def method(self: Any, **arguments: Any) -> str:
        return self._environment.step(name, arguments)

    docstring = function["description"]
    parameters = function["parameters"]["properties"]
    if parameters:
        docstring += "\n\nArgs:"
        docstring += "".join(f"\n    {parameter}: The {parameter}." for parameter in parameters)
    method.__name__ = name
    method.__doc__ = docstring
    method.__annotations__ = get_type_hints(original)
    vars(method)["__signature__"] = inspect.signature(original)
    return method
