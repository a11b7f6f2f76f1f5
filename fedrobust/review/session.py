"""``ReviewSession``: the review of one merge. Auditors search, and reviewers test their claims.

A runtime sends each of ``waiting`` its ``request``, hands in what comes back, and tells ``wait``
the time.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from fedrobust.errors import RefusedError
from fedrobust.identity.signing import Envelope
from fedrobust.ledger.records import Claim, Duty, Review, Upheld, Verdict
from fedrobust.review.messages import ReviewRequest, Stage, opened
from fedrobust.review.roles import Capabilities, line_up

_ROLES: dict[Stage, str] = {"search": "auditor", "review": "reviewer"}


@dataclass(frozen=True)
class ReviewContext:
    """All that a session needs from the run."""

    run: str
    keys: Mapping[str, Sequence[str]]
    f: int
    capabilities: Mapping[str, Capabilities]
    """Of those who may serve."""
    reviewers: Collection[str]
    """Those who may be called to review: all who offer to, or a sample."""
    liars: int
    """How many of the reviewers may be hostile. It is ``f``, unless they are a sample."""
    strikes: Mapping[str, int]
    draw: str
    auditors: int
    """How many search. With none, the version is only tested for harm."""
    request: ReviewRequest
    """The merge, any earlier claims, and any outsized updates."""
    without: Callable[[], Mapping[str, bytes]]


class ReviewSession:
    """Who has been called in each of the two stages, and what they have said."""

    def __init__(self, context: ReviewContext) -> None:
        self._context, self.f = context, context.f
        self._since: dict[tuple[Stage, str], float] = {}
        self.stage: Stage = "search"
        self._called: dict[tuple[Stage, str], str] = {}
        self._heard: dict[tuple[Stage, str], tuple[Envelope, Verdict] | None] = {}
        self._begin("search", context.auditors)

    @property
    def waiting(self) -> list[str]:
        """Those whose verdict is due. With none, the session is over."""
        return [name for stage, name in self._called if (stage, name) not in self._heard]

    def request(self, name: str) -> ReviewRequest:
        """Nobody is shown their own organisation's updates to judge."""
        request = self._context.request
        if self.stage == "search":
            searched = request.sharp or request.merge
            return ReviewRequest("search", request.number, searched, request.budget)
        without = self._without if self._claims() else {}
        return replace(
            request,
            claims=self._claims(),
            without={other: data for other, data in without.items() if other != name},
            including={other: data for other, data in request.including.items() if other != name},
            lacking={other: data for other, data in request.lacking.items() if other != name},
        )

    def receive(self, name: str, data: bytes) -> str | None:
        """Returns why it was refused, if it was. Only ``name`` can be trusted."""
        if name not in self.waiting:
            return "it was not asked for"
        context, key, reason = self._context, (self.stage, name), None
        try:
            envelope, verdict = opened(data, context.keys.get(name, ()))
            if (envelope.run.rpartition("/")[0], envelope.organisation) != (context.run, name):
                raise RefusedError("a replay: it was signed for another run or organisation")
            if (envelope.phase, envelope.sequence) != (self.stage, context.request.number):
                return "late: it answers an earlier request"  # and its sender is still waited for
            self._heard[key] = envelope, verdict
        except RefusedError as refusal:
            self._heard[key], reason = None, str(refusal)
        self._go_on()
        return reason

    def wait(self, now: float, deadline: float, absent: Collection[str] = ()) -> list[str]:
        """Time out the ``absent``, and those called over ``deadline`` ago. Returns their names."""
        since = {name: self._since.setdefault((self.stage, name), now) for name in self.waiting}
        if over := [name for name in since if name in absent or now - since[name] > deadline]:
            self.time_out(over)
            return over + self.wait(now, deadline, absent)
        return []

    def time_out(self, names: Sequence[str] = ()) -> None:
        """Stop waiting for ``names``, or else for everyone."""
        self._heard |= {(self.stage, name): None for name in names or self.waiting}
        self._go_on()

    @property
    def unjudged(self) -> list[str]:
        """Outsized updates that too few have reviewed to clear them."""
        return [] if self._has_verdicts("review") else list(self._context.request.including)

    def convicts(self, votes: int) -> bool:
        """Whether these are more than the liars and one mistaken honest reviewer."""
        return votes > self._context.liars + 1

    def is_overwhelming(self, votes: int) -> bool:
        """Whether these are over ``2f``, or in a sample, over two thirds."""
        context = self._context
        if context.liars == context.f:
            return votes > 2 * context.f
        return self.convicts(votes) and 3 * votes > 2 * len(context.reviewers)

    def review(self) -> Review:
        """What ``f + 1`` organisations have borne out. Liars alone are too few.

        Blame is a finer judgement than a claim, so it takes one more, and most of the verdicts.
        """
        confirmed: defaultdict[Claim, dict[str, set[str]]] = defaultdict(dict)
        f, harm = self._context.liars, defaultdict[str, list[str]](list)
        for name, verdict in self._verdicts("review"):
            for each in verdict.confirmed:
                confirmed[each.claim][name] = set(each.blamed) - {name}
            for other in set(verdict.harmful) & self._context.request.suspects - {name}:
                harm[other].append(name)
        upheld, heard = [], {name for name, _ in self._verdicts("review")}
        for claim in (claim for claim in self._claims() if len(confirmed[claim]) > f):
            votes = confirmed[claim]
            accusers = {o: [n for n in votes if o in votes[n]] for o in self._without}
            blamed = {
                accused: by
                for accused, by in accusers.items()
                if self.convicts(len(by)) and 2 * len(by) > len(heard - {accused})
            }
            upheld.append(Upheld(claim=claim, by=list(votes), blamed=blamed))
        harmful = {name: by for name, by in sorted(harm.items()) if len(by) > f}
        convicted = {*harmful, *(name for each in upheld for name in each.blamed)}
        duties = []
        for (stage, name), why in self._called.items():
            envelope, said = self._heard.get((stage, name)) or (None, None)
            outcome = _outcome(said, {each.claim for each in upheld}, convicted)
            duty = {"member": name, "role": _ROLES[stage], "why": why, "outcome": outcome}
            duties.append(Duty(**duty, envelope=envelope, verdict=said))
        due = self._context.auditors > 0
        tested = not self._claims() or self._has_verdicts("review")
        enough = tested and self._has_verdicts("search")
        return Review(
            draw=self._context.draw,
            searched=due and enough,
            inconclusive=due and not enough,
            duties=duties,
            upheld=upheld,
            harmful=harmful,
        )

    def _has_verdicts(self, stage: Stage) -> bool:
        """Whether enough have answered that finding nothing means something.

        ``f`` who are silent cannot prevent that.
        """
        f, auditors = self._hostile_in(stage), self._context.auditors
        least, most = (1, auditors) if stage == "search" else (f + 1, 2 * f + 1)
        called = sum(own == stage for own, _ in self._called)
        return len(self._verdicts(stage)) >= max(least, min(most, called - f))

    def _hostile_in(self, stage: Stage) -> int:
        return self.f if stage == "search" else self._context.liars

    @cached_property
    def _without(self) -> Mapping[str, bytes]:
        return self._context.without()

    def _verdicts(self, stage: Stage) -> list[tuple[str, Verdict]]:
        heard = ((key, self._heard.get(key)) for key in sorted(self._called))
        return [(name, said[1]) for (own, name), said in heard if said and own == stage]

    def _claims(self) -> list[Claim]:
        found = (claim for _, verdict in self._verdicts("search") for claim in verdict.found)
        return list(dict.fromkeys([*self._context.request.claims, *found]))

    def _begin(self, stage: Stage, wanted: int) -> None:
        context, self.stage, self._wanted = self._context, stage, wanted
        order = line_up(_ROLES[stage], context.capabilities, context.strikes, context.draw)
        if stage == "review":
            order = {name: why for name, why in order.items() if name in context.reviewers}
        self._reserves = list(order.items())[: wanted + self._hostile_in(stage)]
        self._go_on()

    def _go_on(self) -> None:
        """Call others in place of those who have failed, up to ``f`` of them."""
        while self._reserves and len(self.waiting) + len(self._verdicts(self.stage)) < self._wanted:
            name, why = self._reserves.pop(0)
            spare = sum(stage == self.stage for stage, _ in self._called) >= self._wanted
            self._called[self.stage, name] = why + ", after another's time-out" * spare
        if self.stage == "search" and not self.waiting:
            anything = self._claims() or self._context.request.suspects
            self._begin("review", 3 * self._context.liars + 2 if anything else 0)


def _outcome(verdict: Verdict | None, upheld: set[Claim], convicted: set[str]) -> str:
    if verdict is None:
        return "no verdict"
    named = {*verdict.harmful, *(other for each in verdict.confirmed for other in each.blamed)}
    return "done" if upheld.issuperset(verdict.found) and convicted >= named else "not borne out"
