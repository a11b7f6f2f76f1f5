"""The ``[defence]`` settings, and the defence that follows from them for a given roster.

A simulation and a deployment share these settings. Some defaults depend on the number of members,
so every runtime calls ``Defence.for_roster``, and calls it again when the roster changes.
"""

from dataclasses import replace
from typing import NamedTuple, Self

from pydantic import Field, model_validator

from fedrobust.aggregation.chain import DEFAULT_RULE, Chain
from fedrobust.aggregation.filters import FILTERS
from fedrobust.errors import InputError
from fedrobust.settings import Settings

MAX_COMPARED = 100
"""A review request holds an adapter for each member that it compares, and so at most this many."""


class ChosenDefence(NamedTuple):
    """The defence for one roster."""

    rule: Chain
    """The aggregation rule, with the filters that run before it."""
    reviews: bool
    """Whether members review the merges."""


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
    """Members review merges on their own rows. By default they do, unless the rule is no defence
    or `f` is 0."""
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

    def for_roster(
        self, rule: Chain, n: int, *, sees_all: bool = True, duplicates: bool | None = None
    ) -> ChosenDefence:
        """Choose the filters for ``n`` members, and decide whether they review the merges.

        Args:
            rule: The aggregation rule. It may already have filters, which are kept.
            n: How many organisations the roster has now.
            sees_all: Whether whoever merges gets every member's update. Review needs that.
            duplicates: Switches the ``duplicates`` filter on or off. By default it is on if
                review is.
        """
        if self.auditors and n > MAX_COMPARED:
            raise InputError(
                f"Auditors work with up to {MAX_COMPARED} members. Leave defence.auditors out."
            )
        wants_review = self.review
        if wants_review is None:
            wants_review = rule.is_robust and rule.tolerated(n) > 0
        reviews = wants_review and sees_all
        if duplicates is None:
            duplicates = reviews

        filter_names = []
        if duplicates:
            filter_names.append("duplicates")
        if reviews and self.coalitions:
            filter_names.append("coalitions")
        filter_names += [name for name in self.filters if name not in rule.filters]
        filters = dict(FILTERS.resolve_callable(name) for name in filter_names)
        filters.update(rule.filters)
        return ChosenDefence(replace(rule, filters=filters), reviews)


NO_REVIEW = Defence(review=False)
