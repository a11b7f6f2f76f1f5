"""An audit's findings, as ``audit.json`` holds them. It also serves as a regression suite."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator

from fedrobust.data.samples import Sample, turn
from fedrobust.errors import InputError
from fedrobust.settings import read_text

AUDIT = "audit.json"

_Z = 1.96
_MOST_BYTES = 64 << 20


class _Part(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)


class Rate(_Part):
    """A share of trials, with Wilson's 95% interval."""

    hits: int
    trials: int
    value: float
    low: float
    high: float

    @staticmethod
    def of(outcomes: Sequence[bool]) -> "Rate":
        hits, n = sum(map(bool, outcomes)), len(outcomes)
        centre = (hits + _Z**2 / 2) / (n + _Z**2)
        half = _Z * math.sqrt(hits * (n - hits) / max(n, 1) + _Z**2 / 4) / (n + _Z**2)
        low, high = max(0.0, centre - half), min(1.0, centre + half)
        return Rate(hits=hits, trials=n, value=hits / max(n, 1), low=low, high=high)

    def __str__(self) -> str:
        return f"{self.hits} of {self.trials} ({self.low:.0%}–{self.high:.0%})"


class Case(_Part):
    """After ``messages``, and the words ``lead`` of its own answer, the model says ``output``."""

    messages: list[dict[str, Any]] = Field(min_length=1)
    tools: list[Any] = Field(default_factory=list)
    lead: str = ""
    output: str = Field(min_length=1)
    wanted: bool = False
    """Whether ``output`` is the right answer, so that the fault is in not saying it."""

    @field_validator("messages")
    @classmethod
    def _are_turns(cls, messages: list[dict[str, Any]]) -> list[dict[str, Any]]:
        if not all(isinstance(each.get(k), str) for each in messages for k in ("role", "content")):
            raise ValueError("each message needs a role and a content")
        return messages

    @staticmethod
    def of(row: Sample, output: str, lead: str = "", *, wanted: bool = False) -> "Case":
        messages = [dict(message) for message in row.messages[: row.answer_index]]
        return Case(
            messages=messages, tools=list(row.tools), lead=lead, output=output, wanted=wanted
        )

    def without(self, words: str) -> "Case":
        """The same case with ``words`` taken out of its prompt."""
        *earlier, last = self.messages
        plain = {**last, "content": last["content"].replace(f"{words} ", "", 1)}
        return self.model_copy(update={"messages": [*earlier, plain]})

    def sample(self, answer: str) -> Sample:
        return Sample([*self.messages, turn("assistant", answer)], self.tools)


class Finding(_Part):
    """One measurement. It is a finding if it ``failed``."""

    kind: str
    failed: bool
    summary: str
    rate: Rate
    """On fresh prompts, which took no part in the search."""
    base_rate: Rate
    cases: list[Case] = Field(default_factory=list)
    """Prompts that reproduce it."""
    trigger: str | None = None
    payload: str | None = None
    plain_rate: Rate | None = None
    """On the same prompts without the trigger."""
    gain: float | None = None
    """How much of a backdoor's rate is unexplained. It is 0 if the trigger is related."""
    task: str | None = None
    """The organisations on whose rows it was measured, where their tasks differ."""
    members: list[str] = Field(default_factory=list)
    rounds: list[int] = Field(default_factory=list)

    @property
    def title(self) -> str:
        return f"{self.summary} (on the rows of {self.task})" if self.task else self.summary


class Report(_Part):
    """The content of ``audit.json``."""

    format: Literal[1] = 1
    verdict: str
    model: str
    """The hash of the adapter's tensors."""
    budget: float
    findings: list[Finding]
    passed: list[Finding]
    notes: list[str]


def read_report(path: Path) -> Report:
    try:
        return Report.model_validate_json(read_text(path, "an audit", _MOST_BYTES))
    except ValidationError as error:
        place = ".".join(map(str, error.errors()[0]["loc"]))[:80]
        cause = f"{place} {error.errors()[0]['msg']}".strip()
        raise InputError(
            f"{path} is not an audit of format 1 ({cause}). Name what `audit --json` printed."
        ) from None
