"""An example environment, in which an agent guesses a number with one tool.

``begin`` sets a task, the agent calls the ``@tool`` method, and ``verify`` gives the reward.
``expert`` solves the task, to make episodes to train on. See docs/how-to/write-an-environment.md.
"""

from collections.abc import Generator

import numpy as np
from pydantic import PositiveInt
from pydantic.dataclasses import dataclass

from fedrobust import Call, Environment, ToolError, tool


@dataclass(kw_only=True)
class Guessing(Environment):
    """Find a secret number from 1 to ``top`` by binary search."""

    top: PositiveInt = 16

    def begin(self, rng: np.random.Generator) -> str:
        # Drawing through ``structure`` keeps some numbers for held-out tasks alone.
        self.secret = self.structure(lambda generator: int(generator.integers(1, self.top + 1)))
        return f"Guess my number, from 1 to {self.top}."

    @tool
    def guess(self, number: int) -> str:
        """Try a number."""
        if not 1 <= number <= self.top:
            raise ToolError(f"it lies between 1 and {self.top}.")
        is_right = number == self.secret
        self.state["found"] = is_right
        self.done = is_right
        if is_right:
            return "Right."
        return "Higher." if number < self.secret else "Lower."

    def verify(self) -> dict[str, float]:
        return {"found": self.state.get("found", 0)}

    def expert(self) -> Generator[Call, str, None]:
        low, high = 1, self.top
        while True:
            middle = (low + high) // 2
            result = yield Call("guess", {"number": middle})
            if result == "Higher.":
                low = middle + 1
            else:
                high = middle - 1
