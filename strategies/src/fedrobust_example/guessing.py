"""An environment of one's own."""

from collections.abc import Generator

import numpy as np
from pydantic import PositiveInt
from pydantic.dataclasses import dataclass

from fedrobust import Call, Environment, ToolError, tool


@dataclass(kw_only=True)
class Guessing(Environment):
    """Find a number by halving."""

    top: PositiveInt = 16

    def begin(self, rng: np.random.Generator) -> str:
        self.secret = self.structure(lambda shapes: int(shapes.integers(1, self.top + 1)))
        return f"Guess my number, from 1 to {self.top}."

    @tool
    def guess(self, number: int) -> str:
        """Try a number."""
        if not 1 <= number <= self.top:
            raise ToolError(f"it lies between 1 and {self.top}.")
        self.done = self.state["found"] = number == self.secret
        return "Right." if self.done else "Higher." if number < self.secret else "Lower."

    def verify(self) -> dict[str, float]:
        return {"found": self.state.get("found", 0)}

    def expert(self) -> Generator[Call, str, None]:
        low, high = 1, self.top
        while True:
            middle = (low + high) // 2
            result = yield Call("guess", {"number": middle})
            low, high = (middle + 1, high) if result == "Higher." else (low, middle - 1)
