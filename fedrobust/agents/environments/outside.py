"""Adapters for environments from other projects. Each needs the extra of its name."""

import importlib
import inspect
import json
import os
import re
from functools import partial
from types import ModuleType
from typing import Any

import httpx
import numpy as np
from pydantic import ConfigDict, PositiveInt
from pydantic.dataclasses import dataclass

from fedrobust.agents.environments.base import Environment
from fedrobust.agents.environments.questions import Question, Questions
from fedrobust.agents.environments.tools import ToolError
from fedrobust.errors import InputError, first_line, quote, suggest

_SEED_LIMIT = 1 << 30
_RUNS_ANSWERS = re.compile(r"\b(eval|exec|parse_expr|sympify|DatasetSpec)\b")
"""In a Reasoning Gym module, marks a scorer that may run an answer as Python. It errs on the safe
side. ``DatasetSpec`` marks a mix of other tasks, whose scorers it calls."""


def _import(module: str, extra: str) -> ModuleType:
    try:
        return importlib.import_module(module)
    except ImportError:
        raise InputError(f"This needs an extra. Run: pip install 'fedrobust[{extra}]'") from None


@dataclass(kw_only=True, config=ConfigDict(extra="forbid"))
class ReasoningGym(Questions):
    """A task of Reasoning Gym (Stojanovski et al., 2025), by its name."""

    dataset: str = "chain_sum"
    options: dict[str, Any] | None = None
    """That task's own settings."""

    def load(self) -> None:
        if self.material:
            return
        factory = _import("reasoning_gym.factory", extra="reasoning-gym")
        if self.dataset not in factory.DATASETS:
            hint = suggest(self.dataset, factory.DATASETS)
            raise InputError(f"Reasoning Gym has no task {quote(self.dataset)}. {hint}")
        options = {"seed": 0, "size": _SEED_LIMIT, **(self.options or {})}
        try:
            self._entries = factory.create_dataset(self.dataset, **options)
        except (TypeError, ValueError, AssertionError) as error:
            raise InputError(f"Check the options of {self.dataset}: {first_line(error)}") from None
        source = inspect.getsource(inspect.getmodule(self._entries) or factory)
        self._has_safe_scorer = not _RUNS_ANSWERS.search(source)
        self._has_answers = self._entries[0]["answer"] is not None
        if not (self._has_answers or self._has_safe_scorer):
            raise InputError(
                f"{self.dataset} stores no answers, and its scorer may run the agent's as Python. "
                "Choose another task."
            )
        self.material = self.dataset

    def draw(self, rng: np.random.Generator) -> Question:
        entry = self._entries[int(rng.integers(len(self._entries)))]
        return Question(
            entry["question"], partial(self._grade, entry), entry["answer"], self.dataset
        )

    def _grade(self, entry: dict[str, Any], answer: str) -> float:
        """Other members have trained the model, so nothing that it writes may be run."""
        if self._has_safe_scorer:
            return float(self._entries.score_answer(answer, entry))
        return float(answer == entry["answer"])


@dataclass(kw_only=True, config=ConfigDict(extra="forbid"))
class OpenEnv(Environment):
    """An OpenEnv server, whose action is the agent's one tool. Its rewards are summed."""

    url: str = "http://127.0.0.1:8000"
    turns: PositiveInt = 20
    """The most actions that a task should take."""

    def load(self) -> None:
        if self.material:
            return
        os.environ.setdefault("GRADIO_ANALYTICS_ENABLED", "False")  # OpenEnv imports Gradio
        self._client_class = _import("openenv.core.generic_client", "openenv").GenericEnvClient
        try:
            schemas = httpx.get(f"{self.url.rstrip('/')}/schema").raise_for_status().json()
            self._action_schema = schemas["action"]
            self._action_schema["properties"].pop("metadata", None)
        except (httpx.HTTPError, ValueError, KeyError, TypeError) as error:
            raise InputError(
                f"No OpenEnv server answers at {self.url} ({first_line(error)}). Start it."
            ) from None
        self.material = json.dumps(self._action_schema)

    def tools(self) -> list[dict[str, Any]]:
        self.load()
        function = {"name": "act", "description": "Act.", "parameters": self._action_schema}
        return [{"type": "function", "function": function}]

    def begin(self, rng: np.random.Generator) -> str:
        self._server_seed = 2 * int(rng.integers(_SEED_LIMIT)) + self.held_out  # odd if held out
        self.state = {"actions": [], "reward": 0.0}
        self._session: Any = None
        self._goal = self._connect()
        self._disconnect()  # so that an episode which is never played holds no session
        return self._goal

    def _call(self, name: str, arguments: object) -> str:
        if name != "act" or not isinstance(arguments, dict):
            raise ToolError("the only tool is act, and its arguments are an object.")
        if not self._session:  # this is the first action, or the first after a resume
            if self._connect() != self._goal:
                raise InputError(f"{self.url} gave two tasks for one seed. Make it use its seed.")
            for action in self.state["actions"]:
                self._act(action)
        result = self._act(arguments)
        self.state["actions"].append(arguments)
        self.state["reward"] += float(result.reward or 0)
        self.done = result.done
        return json.dumps(result.observation, ensure_ascii=False)

    def verify(self) -> dict[str, float]:
        self._disconnect()  # this is an episode's last call
        return {"task": min(1.0, max(0.0, self.state["reward"]))}

    def steps_needed(self) -> int:
        return self.turns

    def _act(self, action: dict[str, Any]) -> Any:
        try:
            return self._session.step(action)
        except RuntimeError as error:  # the server has refused the action
            wanted = json.dumps(self._action_schema["properties"])
            raise ToolError(f"{first_line(error)}. The arguments are {wanted}") from None
        except Exception as error:  # the client passes on whatever its WebSocket raises
            raise InputError(
                f"{self.url} stopped answering ({first_line(error)}). Start it, and run this again."
            ) from error

    def _connect(self) -> str:
        """Open a session, begin the task in it, and return the first observation."""
        self._session = self._client_class(self.url).sync()
        try:
            result = self._session.reset(seed=self._server_seed)
        except Exception as error:
            raise InputError(
                f"{self.url} began no episode ({first_line(error)}). It must be up, and allow as "
                "many sessions as agent.concurrency or --concurrency."
            ) from error
        return json.dumps(result.observation, ensure_ascii=False)

    def _disconnect(self) -> None:
        if self._session is not None:
            self._session.close()
        self._session = None
