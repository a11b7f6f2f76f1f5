"""Settings that a simulation and a deployment share."""

from typing import Literal, Self

from pydantic import Field, model_validator

from fedrobust.adapters.transport import TransportName
from fedrobust.aggregation.chain import DEFAULT_RULE, Chain
from fedrobust.aggregation.steps import SelfCentred
from fedrobust.errors import InputError
from fedrobust.settings import Settings

MOST_REVIEWED = 100
"""A reviewer is sent one adapter for each member."""

_REVIEWED_BY_DEFAULT = 32
_SLOWEST_HEARD = 10


class Defence(Settings):
    rule: str = DEFAULT_RULE
    """A rule or a chain, such as `arc+nnm+geomedian`. `mean` is no defence."""
    f: int | None = Field(None, ge=0)
    """How many hostile members the rule allows for. By default the most below a third."""
    screen: bool = False
    """Each honest member screens its rows before training, and leaves out those flagged."""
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
    """How many members search the last version for backdoors, as a gate. Each costs about half a
    short run, and only `f + 1` must include an honest one."""
    audit_every: int = Field(0, ge=0)
    """Auditors also search the version after every this many rounds."""
    audit_budget: float = Field(1.0, gt=0, le=100)
    """Scales how many triggers each auditor tries."""
    quarantine: int | None = Field(None, ge=1)
    """For how many merges a convicted member is left out, and for a backdoor at least until a
    version passes. By default, `rounds`."""

    def reviews(self, rule: Chain, n: int) -> bool:
        if self.review and n > MOST_REVIEWED:
            raise InputError(
                f"Review is for up to {MOST_REVIEWED} members. Set defence.review = false."
            )
        usual = rule.is_robust and rule.tolerated(n) > 0 and n <= _REVIEWED_BY_DEFAULT
        return usual if self.review is None else self.review


class Schedule(Settings):
    mode: Literal["sync", "async", "gossip"] = "sync"
    """`sync` merges when all have answered or at the deadline, and `async` when the buffer is full.
    `gossip` has no server."""
    deadline: float = Field(3600.0, gt=0)
    """Seconds for which a synchronous round waits, or a peer that has too few neighbours."""
    quorum: int | None = Field(None, ge=1)
    """The fewest answers from which a synchronous round is merged. By default a simulation needs
    only what the rule does, and a deployment waits for `n − f`."""
    buffer: int | None = Field(None, ge=1)
    """Organisations in each asynchronous merge. By default `3f + 1`, and at most `n − f/2`."""
    max_staleness: int | None = Field(None, ge=0)
    """How many versions old an asynchronous update's start may be. By default `10⌈n/buffer⌉`."""
    damping: float = Field(0.5, ge=0, le=2)
    """An update that is `s` versions old, or the buffer's median if that is more, is scaled by
    `(1 + s)` to minus this power."""
    server_step: float | None = Field(None, gt=0, le=100)
    """What multiplies each merged update. In synchronous rounds it is chosen at the first merge:
    1 if members share a task, and up to 3 if their tasks differ. Otherwise it is 1."""
    transport: TransportName = "float32"
    """`bf16` halves the bytes both ways. `int8` also quarters those of updates."""

    @model_validator(mode="after")
    def _can_gossip(self) -> Self:
        if self.mode == "gossip" and self.transport != "float32":
            raise ValueError(
                'Peers share no model to send changes from. Set schedule.transport = "float32".'
            )
        if self.mode == "gossip" and self.server_step not in (None, 1):
            raise ValueError(
                "A longer step would drive peers' models apart. Leave schedule.server_step out."
            )
        return self

    def wanted(self, rule: Chain, n: int) -> int:
        """How many organisations' answers fill an asynchronous buffer."""
        f = rule.tolerated(n)
        return min(n, self.buffer or _served(rule, min(max(2, 3 * f + 1), n - (f + 1) // 2), n))

    def needed(self, rule: Chain, n: int) -> int:
        """The fewest answers that are merged. By default, ``f`` silent ones cannot hold that up."""
        live = _served(rule, n - rule.tolerated(n), n)
        return (
            min(n, self.quorum or live) if self.mode == "sync" else min(live, self.wanted(rule, n))
        )

    def cut_off(self, rule: Chain, n: int) -> int:
        if self.mode == "sync":
            return 0
        usual = _SLOWEST_HEARD * -(-n // self.wanted(rule, n))
        return usual if self.max_staleness is None else self.max_staleness

    def require(self, rule: Chain, n: int) -> None:
        """Refuse a rule, a quorum or a buffer that ``n`` organisations cannot serve."""
        if isinstance(rule.last[1], SelfCentred):
            raise InputError(
                f'{rule} starts from a peer\'s own update. Set schedule.mode = "gossip", or '
                "choose another defence.rule."
            )
        key = "quorum" if self.mode == "sync" else "buffer"
        if (getattr(self, key) or 0) > n:
            raise InputError(f"schedule.{key} is more than the {n} organisation(s). Lower it.")
        for count, what in (
            (n, "the number of members"),
            (self.needed(rule, n), f"schedule.{key}"),
        ):
            try:
                rule.require(count, rule.tolerated(n))
            except InputError as error:
                raise InputError(
                    f"defence.rule does not suit defence.f and {what}. {error}"
                ) from None


def patience(opened: float, enough: float) -> float:
    """When to stop waiting for a full buffer: after as long again as enough answers took."""
    return enough + (enough - opened)


def _served(rule: Chain, least: int, n: int) -> int:
    return next((count for count in range(least, n) if rule.serves(count, rule.tolerated(n))), n)
