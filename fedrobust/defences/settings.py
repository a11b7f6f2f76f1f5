"""The ``[defence]`` settings that a simulation and a deployment share."""

from dataclasses import replace
from typing import Self

from pydantic import Field, model_validator

from fedrobust.aggregation.chain import DEFAULT_RULE, Chain
from fedrobust.aggregation.filters import FILTERS
from fedrobust.errors import InputError
from fedrobust.settings import Settings

MOST_REVIEWED = 100
"""A reviewer is sent one adapter for each member."""

_REVIEWED_BY_DEFAULT = 32


class Defence(Settings):
    """The ``[defence]`` table."""

    rule: str = DEFAULT_RULE
    """A rule or a chain, such as `arc+nnm+geomedian`. `mean` is no defence."""
    f: int | None = Field(None, ge=0)
    """How many hostile members the rule allows for. By default the most below a third."""
    filters: list[str] = Field(default_factory=list)
    """Update filters to run before the rule, after any built-in ones that are on."""
    screen: bool = False
    """Ask every member to screen its rows, even one that has switched `data.screen` off."""
    signatures: bool = False
    """Members that screen also share signatures, to find poison that is spread thin."""
    review: bool | None = None
    """Members review merges on their own rows. By default they do, unless the rule is no defence,
    `f` is 0, or there are over 32 of them."""
    coalitions: bool = True
    """With review, set aside a few members that keep leaving the others in the same direction.
    Under `auto`, this applies only among members who share a task."""
    score_every: int | None = Field(None, ge=0)
    """With review, members score each other's updates every this many merges. By default every
    merge in a simulation of agents, and otherwise never."""
    auditors: int = Field(0, ge=0, le=100)
    """How many members search the last version for backdoors, as a gate. Each can cost as much as
    a short run, and only `f + 1` must include an honest one."""
    audit_every: int = Field(0, ge=0)
    """Auditors also search the version after every this many rounds."""
    audit_budget: float = Field(1.0, gt=0, le=100)
    """Scales how many triggers each auditor tries."""
    quarantine: int | None = Field(None, ge=1)
    """For how many merges a convicted member is left out, and for a backdoor at least until a
    version passes. By default, `rounds`."""

    @model_validator(mode="after")
    def _is_consistent(self) -> Self:
        if self.signatures and not self.screen:
            raise ValueError("defence.signatures is part of screening. Set defence.screen too.")
        return self

    def filtered(self, rule: Chain, *, reviews: bool, duplicates: bool | None = None) -> Chain:
        """``rule`` behind the built-in filters that come with review, and then all others."""
        usual = ["duplicates"] * (reviews if duplicates is None else duplicates)
        usual += ["coalitions"] * (reviews and self.coalitions)
        named = [
            name for name in (*usual, *self.filters) if name in usual or name not in rule.filters
        ]
        return replace(rule, filters={**dict(map(FILTERS.function, named)), **rule.filters})

    def reviews(self, rule: Chain, n: int) -> bool:
        if self.review and n > MOST_REVIEWED:
            raise InputError(
                f"Review is for up to {MOST_REVIEWED} members. Set defence.review = false."
            )
        usual = rule.is_robust and rule.tolerated(n) > 0 and n <= _REVIEWED_BY_DEFAULT
        return usual if self.review is None else self.review


def default_defence(rule: Chain, n: int) -> Chain:
    """``rule`` behind the filters that a run of ``n`` members has by default."""
    return Defence().filtered(rule, reviews=Defence().reviews(rule, n))
