"""The ``[schedule]`` and ``[gossip]`` settings that a simulation and a deployment share."""

from typing import Literal, Self

from pydantic import Field, model_validator

from fedrobust.aggregation.chain import Chain
from fedrobust.aggregation.steps import SelfCentred
from fedrobust.errors import InputError
from fedrobust.lora.state_dicts import TransportName
from fedrobust.settings import Settings

_SLOWEST_HEARD = 10


class Gossip(Settings):
    """The ``[gossip]`` table."""

    graph: Literal["auto", "complete", "ring", "regular", "resampled"] = "auto"
    """Whom each peer listens to. `auto` is `complete` up to 32 organisations, then `resampled`."""
    degree: int | None = Field(None, ge=1, le=1000)
    """Each peer's neighbours in a `regular` or `resampled` graph. By default `2⌈log₂ n⌉`."""
    epoch: int = Field(1, ge=1)
    """For how many steps a `resampled` graph stands."""
    similarity: bool = True
    """Give organisations whose updates are nearly the same one place between them."""
    retry: float = Field(5.0, ge=0.05)
    """Seconds after which a peer asks again for what has not come. Other waits scale with it."""


class Schedule(Settings):
    """The ``[schedule]`` table, and the counts of answers that follow from it."""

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
    """What multiplies each merged update. Under `auto` and `even`, the first merge decides: 1 if
    members share a task, and up to 4 if not. Under other rules, and in `async`, it is 1."""
    transport: TransportName = "float32"
    """`bf16` halves the bytes both ways. `int8` also quarters those of updates."""

    @model_validator(mode="after")
    def _can_gossip(self) -> Self:
        if self.mode == "gossip" and self.transport != "float32":
            raise ValueError(
                'Peers share no model to send changes from. Set schedule.transport = "float32".'
            )
        return self

    def wanted(self, rule: Chain, n: int) -> int:
        """How many organisations' answers fill an asynchronous buffer."""
        f = rule.tolerated(n)
        return min(n, self.buffer or rule.fewest(f, min(max(2, 3 * f + 1), n - (f + 1) // 2), n))

    def needed(self, rule: Chain, n: int) -> int:
        """The fewest answers that are merged. By default, ``f`` silent ones cannot hold that up."""
        f = rule.tolerated(n)
        if self.mode == "gossip":  # nor can the slowest neighbour
            return rule.fewest(f, max(min(2, n), n - max(1, f)), n)
        live = rule.fewest(f, n - f, n)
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
