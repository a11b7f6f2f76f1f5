"""The settings of a run that a scenario and a federation's file share.

Throughout, ``n`` is the number of organisations, and ``f`` is how many of them may be hostile.
"""

import math
from collections.abc import Mapping
from typing import Annotated, Literal, get_args

from pydantic import BeforeValidator, Field

from fedrobust.aggregation.chain import Chain
from fedrobust.aggregation.steps import SelfCentred
from fedrobust.errors import InputError, quote, suggest
from fedrobust.lora.transports import TransportName
from fedrobust.settings import Settings
from fedrobust.tracking.settings import Tracked
from fedrobust.training.settings import LoraSettings, TrainSettings

_MAX_SLOWDOWN = 10
"""By default, a member that is this many times slower than the rest still has its update merged."""


class RunSettings(Tracked):
    """The keys and tables that are the same in a scenario and in a federation's file."""

    seed: int = Field(0, ge=0, lt=1 << 63)
    """Decides the starting adapter and the order of rows. In a simulation it also decides the
    partition, the attackers and every other draw."""
    rounds: int = Field(8, ge=1)
    """Rounds of training and merging. In `async`, it is the mean number of updates from an honest
    member. In `gossip`, it is the steps that each peer takes."""
    lora: LoraSettings = LoraSettings()
    train: TrainSettings = TrainSettings()


class Retention(Settings):
    """The key that prunes a run folder, at a coordinator or a peer."""

    keep: int | None = Field(None, ge=1)
    """Keep the updates of only this many of the last merges. By default all are kept, since `audit`
    and `rollback` need them."""


class Hiding(Settings):
    """The key of ``[privacy]`` that holds for a whole federation."""

    hide_updates: bool = False
    """Keep each member's update from the coordinator. Another organisation then runs a second
    server, and the two must not collude."""

    def refuse_hiding_with(
        self, run: RunSettings, schedule: "Schedule", more: Mapping[str, object]
    ) -> None:
        """Refuse what needs a single update. ``more`` has further such settings, by dotted key."""
        incompatible = {
            f'schedule.mode = "{schedule.mode}"': schedule.mode != "sync",
            "train.method": run.train.method,
            "train.momentum": run.train.momentum,
            **more,
        }
        for key, value in incompatible.items():
            if value and self.hide_updates:
                raise ValueError(
                    f"privacy.hide_updates opens one sum of all members' updates in each round, "
                    f"and {key} needs more than that. Leave one of them out."
                )


GraphName = Literal["auto", "complete", "ring", "regular", "resampled"]


def _check_graph(setting: object) -> object:
    if not isinstance(setting, dict):
        if setting not in get_args(GraphName):
            hint = suggest(str(setting), get_args(GraphName))
            raise ValueError(f"gossip.graph cannot be {quote(setting)}, if it is no table. {hint}")
        return setting
    for name, neighbours in setting.items():
        is_list = isinstance(neighbours, list) and len(neighbours) > 0
        if not is_list:
            raise ValueError(f"gossip.graph: give {quote(name)} a list of one or more names.")
        if not all(isinstance(other, str) for other in [name, *neighbours]):
            raise ValueError('gossip.graph: name its nodes as members are named, as in "member-1".')
        if len({name, *neighbours}) <= len(neighbours):
            raise ValueError(
                f"gossip.graph: {quote(name)} lists itself, or a neighbour twice. Remove that."
            )
    return setting


class Gossip(Settings):
    """The ``[gossip]`` table."""

    graph: Annotated[GraphName | dict[str, list[str]], BeforeValidator(_check_graph)] = "auto"
    """Whom each peer listens to: `complete`, `ring`, `regular`, `resampled`, or a table from each
    peer's name to a list of its neighbours. `auto` is `complete` up to 32 organisations, then
    `resampled`."""
    degree: int | None = Field(None, ge=1, le=1000)
    """Each peer's neighbours in a `regular` or `resampled` graph. By default `2⌈log₂ n⌉`."""
    epoch: int = Field(1, ge=1)
    """The steps after which a `resampled` graph is drawn again."""
    similarity: bool = True
    """Count organisations whose updates are nearly the same as one organisation."""
    retry: float = Field(5.0, ge=0.05)
    """Seconds after which a peer asks again for a missing message. Other waits scale with it."""


class Schedule(Settings):
    """The ``[schedule]`` table, and the counts of answers that follow from it."""

    mode: Literal["sync", "async", "gossip"] = "sync"
    """`sync` merges when all have answered or at the deadline, and `async` when the buffer is full.
    `gossip` has no server."""
    deadline: float = Field(3600.0, gt=0)
    """Seconds that a synchronous round waits for updates. In gossip, seconds that a peer waits
    for enough neighbours. If you leave it out, a deployed round can last longer: it waits for a
    connected member for up to twice the time of that member's slowest answer."""
    quorum: int | None = Field(None, ge=1)
    """The fewest updates from which a synchronous round is merged. By default a simulation needs
    only as many as the rule does, and a deployment waits for `n − f`."""
    buffer: int | None = Field(None, ge=1)
    """Organisations in each asynchronous merge. By default `3f + 1`, and at most `n − f/2`."""
    max_staleness: int | None = Field(None, ge=0)
    """In `async`, drop an update that was trained from a version more than this many merges old.
    By default `10⌈n/buffer⌉`."""
    damping: float = Field(0.5, ge=0, le=2)
    """In `async`, divide an update by `(1 + s)` to this power. `s` is how many versions old it is,
    or the buffer's median age if that is more."""
    server_step: float | None = Field(None, gt=0, le=100)
    """The multiplier of each merged update. Under `auto` and `even`, the first merge decides: 1 if
    members share a task, and up to 4 if not. Under other rules, and in `async`, it is 1."""
    transport: TransportName = "int4"
    """How adapters are sent. With `int4`, `int8` and `bf16`, only their changes are sent, as
    integers of 4, 8 and 16 bits. With `float32` they are sent whole."""

    @property
    def follows_pace(self) -> bool:
        """Whether a deployed round may outlast ``deadline``, for a member that needs longer."""
        return self.mode != "async" and "deadline" not in self.model_fields_set

    def buffer_size(self, rule: Chain, n: int) -> int:
        """How many organisations' updates fill an asynchronous buffer."""
        if self.buffer:
            return min(n, self.buffer)
        f = rule.tolerated(n)
        usual_size = min(max(2, 3 * f + 1), n - (f + 1) // 2)
        return min(n, rule.min_updates(f, usual_size, n))

    def min_updates(self, rule: Chain, n: int) -> int:
        """The fewest updates that are merged. By default, ``f`` silent members cannot block it."""
        f = rule.tolerated(n)
        if self.mode == "gossip":
            # A peer does not wait for its slowest neighbour, even where f is 0.
            return rule.min_updates(f, max(min(2, n), n - max(1, f)), n)
        without_silent = rule.min_updates(f, n - f, n)
        if self.mode == "sync":
            return min(n, self.quorum or without_silent)
        return min(without_silent, self.buffer_size(rule, n))

    def staleness_limit(self, rule: Chain, n: int) -> int:
        """How many versions old an update may be, and still be merged."""
        if self.mode == "sync":
            return 0
        merges_per_round = math.ceil(n / self.buffer_size(rule, n))
        if self.max_staleness is None:
            return _MAX_SLOWDOWN * merges_per_round
        return self.max_staleness

    def require(self, rule: Chain, n: int) -> None:
        """Refuse a rule, a quorum or a buffer that ``n`` organisations cannot serve."""
        if isinstance(rule.last_rule, SelfCentred):
            raise InputError(
                f'{rule} starts from a peer\'s own update. Set schedule.mode = "gossip", or '
                "choose another defence.rule."
            )
        if self.mode == "sync":
            key, size = "schedule.quorum", self.quorum
        else:
            key, size = "schedule.buffer", self.buffer
        if size is not None and size > n:
            raise InputError(f"{key} is more than the {n} organisation(s). Lower it.")

        for count, origin in ((n, "the number of members"), (self.min_updates(rule, n), key)):
            try:
                rule.require(count, rule.tolerated(n))
            except InputError as error:
                raise InputError(
                    f"defence.rule does not suit defence.f and {origin}. {error}"
                ) from None
