"""Review among peers. Each holds the same hearing on its own merge, and hears the others' verdicts.

Peers cannot go back together, so the last search comes half-way. Each then takes the steps of those
who are convicted out of its own model, and the remaining steps mend what that costs.
"""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import replace

from fedrobust.errors import RefusedError
from fedrobust.federation.coordinator import Decision
from fedrobust.federation.review.court import Court
from fedrobust.federation.review.hearing import Hearing
from fedrobust.federation.review.papers import MOST_VERDICT_BYTES, Docket
from fedrobust.federation.review.standing import contributions, last_passed, less
from fedrobust.federation.settings import Defence
from fedrobust.gossip.journal import Journal
from fedrobust.gossip.messages import Update
from fedrobust.ledger.records import Verdict
from fedrobust.membership.envelope import frame
from fedrobust.membership.keys import digest

STAGES = ("search", "review")

Mix = Callable[[Collection[str]], Decision]
"""The peer's merge, with some updates vetoed."""


class Panel:
    """One step's hearing. ``decision`` is the peer's merge, which is not stored until it ends."""

    def __init__(
        self,
        journal: Journal,
        court: Court,
        hearing: Hearing,
        decision: Decision,
        mix: Mix,
        payloads: Mapping[str, bytes],
        f: int,
        now: float,
    ) -> None:
        self._journal, self._court, self._hearing = journal, court, hearing
        self._decision, self._mix, self._payloads, self._f = decision, mix, payloads, f
        self.sitting: dict[str, float] = {}
        """When each other peer last said that it is in this hearing too."""
        self.step, self._called = decision.record.sequence, (now, hearing.waiting)
        self._held: dict[tuple[str, str], bytes] = {}
        for own in verdicts_for(journal, self.step):  # after a restart
            self.take(own)

    @property
    def waiting(self) -> list[str]:
        return self._hearing.waiting

    def docket(self) -> Docket | None:
        """What this peer has to judge now, if anything."""
        name, stage = self._journal.name, self._hearing.stage
        due = name in self.waiting and not self._journal.find(stage, self.step)
        return self.docket_of(name) if due else None

    def docket_of(self, name: str) -> Docket:
        return self._hearing.docket(name)

    def judged(self, docket: Docket, verdict: Verdict) -> Update:
        body = verdict.model_dump_json().encode()
        vow = self._journal.vow(docket.stage, docket.number, digest(body), objects=[body])
        self.take(
            own := Update(vow.envelope, self._journal.history.store.get(vow.envelope.payload))
        )
        return own

    def take(self, verdict: Update) -> None:
        """A verdict that comes before this peer has called for it is kept until then."""
        sent = verdict.envelope
        if len(verdict.data) > MOST_VERDICT_BYTES:
            raise RefusedError("oversize: the verdict is too long")
        self._held.setdefault((sent.phase, sent.organisation), frame(sent, verdict.data))
        self._hear()

    def wait(self, now: float, deadline: float, quiet: float) -> None:
        """Call others after the ``deadline``, or when all who are due have been ``quiet``."""
        if self._called[1] != self.waiting:
            self._called = now, self.waiting
        began, own = self._called[0], self._journal.name
        last = max(
            (now if n == own else self.sitting.get(n, began) for n in self.waiting), default=now
        )
        if now - began > deadline or now - max(began, last) > quiet:
            self._hearing.time_out()
            self._hear()

    def ruled(self) -> Decision:
        history, decision = self._journal.history, self._decision
        review = self._court.sentence(self._hearing.review(), decision.record, self._f)
        if review.harmful:
            decision = self._mix(review.harmful)
        changes: dict[str, object] = {"review": review}
        if convicted := review.quarantined.keys() - review.harmful.keys():
            sums = contributions(
                history, last_passed(history), (decision.record, self._payloads), weighted=True
            )
            model = less(decision.model, sums, sorted(convicted), history.start.scale)
            changes = {
                "review": review.model_copy(update={"held_back": decision.record.model}),
                "model": digest(model),
            }
            decision = Decision(decision.record, [*decision.objects, model], model)
        return replace(decision, record=decision.record.model_copy(update=changes))

    def _hear(self) -> None:
        while due := [name for name in self.waiting if (self._hearing.stage, name) in self._held]:
            self._hearing.receive(due[0], self._held[self._hearing.stage, due[0]])


def convene(
    journal: Journal,
    defence: Defence,
    mix: Mix,
    payloads: Mapping[str, bytes],
    keys: Mapping[str, Sequence[str]],
    f: int,
    now: float,
) -> Panel | Decision:
    """The roles come from the run and the step, which all know beforehand and none can bias."""
    decision, history = mix(()), journal.history
    court, record = Court(history, defence), decision.record
    hearing = court.convene(
        record.model_copy(update={"silent": []}),  # peers differ in whom they have heard
        decision.model,
        payloads,
        lambda names: mix(names).model,
        keys=keys,
        f=f,
        draw=lambda: digest(f"{history.start.run} {record.sequence}".encode()),
        searching=court.is_due(record.rounds_done, (history.start.rounds + 1) // 2),
    )
    return Panel(journal, court, hearing, decision, mix, payloads, f, now) if hearing else decision


def verdicts_for(journal: Journal, step: int) -> Iterator[Update]:
    """What a peer has itself said of ``step``."""
    for stage in STAGES:
        if vow := journal.find(stage, step):
            yield Update(vow.envelope, journal.history.store.get(vow.envelope.payload))
