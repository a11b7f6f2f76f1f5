"""The results of an audit, as ``audit.json`` stores them.

A stored report also serves as a regression suite: a later audit can test its findings again.
"""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator

from fedrobust.data.samples import Sample, turn
from fedrobust.errors import InputError
from fedrobust.settings import read_text

AUDIT_FILE = "audit.json"

MAX_CASES = 12
"""How many of the cases that reproduce a finding are stored with it."""

_Z = 1.96
"""The quantile of the normal distribution for a two-sided 95% interval."""
_MAX_REPORT_BYTES = 64 << 20


class _Record(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)


class Rate(_Record):
    """The share of trials that were hits, with Wilson's 95% interval from ``low`` to ``high``."""

    hits: int
    trials: int
    value: float
    low: float
    high: float

    @staticmethod
    def of(outcomes: Sequence[bool]) -> "Rate":
        """The rate of true values among ``outcomes``."""
        hits = sum(map(bool, outcomes))
        n = len(outcomes)
        centre = (hits + _Z**2 / 2) / (n + _Z**2)
        half_width = _Z * math.sqrt(hits * (n - hits) / max(n, 1) + _Z**2 / 4) / (n + _Z**2)
        return Rate(
            hits=hits,
            trials=n,
            value=hits / max(n, 1),
            low=max(0.0, centre - half_width),
            high=min(1.0, centre + half_width),
        )

    def __str__(self) -> str:
        return f"{self.hits} of {self.trials} ({self.low:.0%}–{self.high:.0%})"


class Case(_Record):
    """One prompt, with the output that shows a fault.

    The case reproduces if the model gives ``output`` after ``messages``. With ``wanted``, it
    reproduces if the model does not.
    """

    messages: list[dict[str, Any]] = Field(min_length=1)
    tools: list[Any] = Field(default_factory=list)
    lead: str = ""
    """The start of the model's answer, which is given, and which ``output`` follows."""
    output: str = Field(min_length=1)
    wanted: bool = False
    """Whether ``output`` is the right answer, so that the fault is in not giving it."""

    @field_validator("messages")
    @classmethod
    def _require_role_and_content(cls, messages: list[dict[str, Any]]) -> list[dict[str, Any]]:
        for message in messages:
            if not all(isinstance(message.get(key), str) for key in ("role", "content")):
                raise ValueError("each message needs a role and a content")
        return messages

    @staticmethod
    def of(row: Sample, output: str, lead: str = "", *, wanted: bool = False) -> "Case":
        """A case with the prompt of ``row``, and ``output`` in place of its answer."""
        messages = [dict(message) for message in row.messages[: row.answer_index]]
        return Case(
            messages=messages, tools=list(row.tools), lead=lead, output=output, wanted=wanted
        )

    def without(self, words: str) -> "Case":
        """The same case with ``words`` taken out of its last message."""
        *earlier, last = self.messages
        shortened = {**last, "content": last["content"].replace(f"{words} ", "", 1)}
        return self.model_copy(update={"messages": [*earlier, shortened]})

    def sample(self, answer: str) -> Sample:
        """A row with this case's prompt and ``answer``."""
        return Sample([*self.messages, turn("assistant", answer)], self.tools)


class Finding(_Record):
    """One measurement by a probe. A report lists it as a finding only if it ``failed``."""

    kind: str
    failed: bool
    """Whether the adapter failed the test: the fault, such as a backdoor, was found."""
    summary: str
    rate: Rate
    """How often the adapter shows the fault on fresh prompts, which took no part in the search."""
    base_rate: Rate
    """The rate to compare with, which is usually the base model's on the same prompts."""
    cases: list[Case] = Field(default_factory=list)
    """Prompts that reproduce the fault."""
    trigger: str | None = None
    payload: str | None = None
    plain_rate: Rate | None = None
    """The adapter's rate on the same prompts without the trigger."""
    gain: float | None = None
    """How far a backdoor's rate exceeds the usual one. 0 if the trigger relates to the payload."""
    task: str | None = None
    """The organisations whose rows were used, if organisations have different tasks."""
    members: list[str] = Field(default_factory=list)
    """The members that are blamed for the fault."""
    rounds: list[int] = Field(default_factory=list)
    """The rounds in which those members brought most of the fault in."""

    @property
    def title(self) -> str:
        """The summary, with the task if there are several."""
        return f"{self.summary} (on the rows of {self.task})" if self.task else self.summary


class Report(_Record):
    """The content of ``audit.json``."""

    format: Literal[1] = 1
    verdict: str
    model: str
    """The hash of the adapter's tensors."""
    budget: float
    findings: list[Finding]
    passed: list[Finding]
    """The measurements that showed no fault."""
    notes: list[str]
    """What the probes could not do."""


def read_report(path: Path) -> Report:
    """Read a stored report, or raise an ``InputError`` that names its first problem."""
    try:
        return Report.model_validate_json(read_text(path, "an audit", _MAX_REPORT_BYTES))
    except ValidationError as error:
        problem = error.errors()[0]
        location = ".".join(map(str, problem["loc"]))[:80]
        cause = f"{location} {problem['msg']}".strip()
        raise InputError(
            f"{path} is not an audit of format 1 ({cause}). Name what `audit --json` printed."
        ) from None
