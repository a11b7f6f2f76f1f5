"""The registry of environments, and ``environment``, which makes one from its name."""

import copy
from typing import Any

from fedrobust.agents.environments.base import Environment
from fedrobust.agents.environments.coding.environment import Coding
from fedrobust.agents.environments.outside import OpenEnv, ReasoningGym
from fedrobust.agents.environments.questions import Prompts
from fedrobust.agents.environments.research.environment import Research
from fedrobust.errors import InputError, quote
from fedrobust.registry import Registry

ENVIRONMENTS = Registry(
    "environment",
    {
        "coding": Coding,
        "openenv": OpenEnv,
        "prompts": Prompts,
        "reasoning_gym": ReasoningGym,
        "research": Research,
    },
)

EnvironmentLike = Any
"""Text such as ``"coding(length=3)"``, an :class:`Environment`, or its class."""


def environment(like: EnvironmentLike) -> Environment:
    """Make an environment by name, with any options: ``environment("research(difficulty=2)")``.

    ``like`` may also be a class, which is instantiated, or an environment, which is copied.
    """
    like = like() if isinstance(like, type) else copy.copy(like)
    if isinstance(like, str):
        candidates = [parsed for _, parsed in ENVIRONMENTS.parse(like)]
    else:
        candidates = [like]
    result = candidates[0]
    if len(candidates) > 1 or not isinstance(result, Environment):
        raise InputError(f"{quote(like)} is not one environment. Name one, such as 'coding'.")
    if "state" not in vars(result):
        raise InputError(f"{type(result).__name__}.__init__ must call super().__init__().")
    return result
