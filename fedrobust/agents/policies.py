"""``Policy``, which takes the turns of episodes, and ``Scripted``, which follows a script."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Iterable, Sequence
from dataclasses import dataclass
from typing import cast

from fedrobust.agents.environments.base import Environment, Script
from fedrobust.agents.environments.tools import BUSY, Call
from fedrobust.agents.episode import Author, Episode
from fedrobust.agents.replies import Reply

SCRIPTS: dict[str, Callable[[Environment], Iterable[Call | str]]] = {
    "expert": lambda environment: environment.expert(),
    "cheat": lambda environment: environment.cheat(),
    "empty": lambda environment: [],
}
"""The scripted policies, by the names that ``--policy`` takes."""


class Policy(ABC):
    """Decides an agent's next turn."""

    author: Author
    """How trajectories name this policy."""
    batched = False
    """If true, ``act`` gets all waiting episodes at once, always on the same thread. Otherwise it
    gets one episode at a time, on many threads."""

    @abstractmethod
    def act(self, episodes: Sequence[Episode]) -> list[Reply]:
        """Return the next turn of each episode."""


@dataclass
class _ScriptState:
    """How far a script has come in one episode."""

    script: Script
    call: Call | str | None = None
    """The next call, or words to say. None before the script starts, and after it ends."""
    messages_seen: int = 0


class Scripted(Policy):
    """Follows one of ``SCRIPTS``.

    It repeats a call that found its tool busy, and skips calls to tools that are not on offer.
    """

    def __init__(self, name: str) -> None:
        self.author = Author(name)
        self._make_script = SCRIPTS[name]

    def act(self, episodes: Sequence[Episode]) -> list[Reply]:
        return [self._reply(episode) for episode in episodes]

    def _reply(self, episode: Episode) -> Reply:
        """Send the script each result that it has not seen. After a resume, that is all of them."""
        environment = episode.environment
        if episode.memory is None:
            episode.memory = _ScriptState(_as_generator(self._make_script(environment)))
        state: _ScriptState = episode.memory

        for message in episode.messages[state.messages_seen :]:
            is_goal = message["role"] == "user"
            is_result = message["role"] == "tool" and message["content"] != BUSY
            if is_goal or is_result:
                result = message["content"] if state.call is not None else None
                state.call = _advance(state.script, result, environment)
        state.messages_seen = len(episode.messages)

        if state.call is None:
            return Reply("Done.")
        if isinstance(state.call, str):
            return Reply(state.call)
        return Reply(state.call.thought, [state.call])


def _as_generator(calls: Iterable[Call | str]) -> Script:
    """A script that needs no results may be a plain list, which has no ``send``."""
    return cast(Script, calls if isinstance(calls, Generator) else (call for call in calls))


def _advance(script: Script, result: str | None, environment: Environment) -> Call | str | None:
    """Send ``result`` to the script, and return its next call that is on offer, if any."""
    try:
        call = next(script) if result is None else script.send(result)
        while isinstance(call, Call) and not environment.offers(call.name):
            call = script.send("")
    except StopIteration:
        return None
    return call
