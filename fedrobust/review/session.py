"""``ReviewSession``: the review of one merge. It calls members, and counts their verdicts.

A review has two stages. In ``search``, auditors look for backdoors, and report them as claims. In
``review``, reviewers test those claims and any suspect updates. A stage with nothing to do is
skipped. A member that gives no valid verdict is replaced by a reserve.

The session opens no socket and reads no clock. A runtime drives it:

    while session.waiting:
        ...                             # send session.request(name) to each name in session.waiting
        session.receive(name, reply)    # for each reply that arrives
        session.wait(now, deadline)     # times out the members who are late

``tally`` then gives the result.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

from fedrobust.errors import RefusedError
from fedrobust.identity.signing import Envelope
from fedrobust.ledger.records import Claim, Duty, Review, Upheld, Verdict
from fedrobust.review.messages import ReviewRequest, Stage, open_verdict
from fedrobust.review.roles import Capabilities, calling_order

_ROLE_OF_STAGE: dict[Stage, str] = {"search": "auditor", "review": "reviewer"}


@dataclass(frozen=True)
class ReviewContext:
    """All that a session needs to know about the run."""

    run: str
    keys: Mapping[str, Sequence[str]]
    """Each organisation's public keys."""
    f: int
    """How many of all the members may be hostile."""
    capabilities: Mapping[str, Capabilities]
    """The capabilities of each member that may be called."""
    reviewers: Collection[str]
    """The members that may be called to review: all who offer to, or a sample of them."""
    liars: int
    """How many of the reviewers may be hostile. It is ``f``, unless the reviewers are a sample."""
    strikes: Mapping[str, int]
    """Each member's faults so far. Members with fewer are called first."""
    draw: str
    """The random seed of the order in which members are called."""
    auditors: int
    """How many members search for backdoors. With 0, the updates are only tested for harm."""
    request: ReviewRequest
    """The merge, its altered copies and any earlier claims. Each member's request comes from it."""
    make_without_contribution: Callable[[], Mapping[str, bytes]]
    """Makes the merge without each member's contribution. It is called only if there is a claim."""


class _Call(NamedTuple):
    """One member's duty in one stage."""

    stage: Stage
    member: str


class _Reply(NamedTuple):
    envelope: Envelope
    verdict: Verdict


class ReviewSession:
    """Keeps track of who has been called in each stage, and of what they have answered."""

    def __init__(self, context: ReviewContext) -> None:
        self.f = context.f
        self.stage: Stage = "search"
        self._context = context
        self._calls: dict[_Call, str] = {}
        """Every call so far, with a note on why that member was called."""
        self._replies: dict[_Call, _Reply | None] = {}
        """The calls that are over. None stands for a time-out or an invalid reply."""
        self._waiting_since: dict[_Call, float] = {}
        self._wanted_verdicts = 0
        """How many verdicts the current stage tries to collect."""
        self._uncalled: list[tuple[str, str]] = []
        """The members that the current stage may still call, in order, each with its note."""
        self._begin_stage("search", context.auditors)

    # What a runtime calls

    @property
    def waiting(self) -> list[str]:
        """The members whose verdicts are due. When there are none, the session is over."""
        return [call.member for call in self._calls if call not in self._replies]

    def request(self, name: str) -> ReviewRequest:
        """The request for the member ``name``. No member is asked to judge its own updates."""
        request = self._context.request
        if self.stage == "search":
            # A weak backdoor is easier to find in ``ReviewRequest.amplified``, if there is one.
            adapter_to_search = request.amplified or request.merge
            return ReviewRequest("search", request.number, adapter_to_search, request.budget)
        claims = self._claims()
        without_contribution = self._without_contribution if claims else {}
        return replace(
            request,
            claims=claims,
            without_contribution=_all_but(name, without_contribution),
            with_one_outsized=_all_but(name, request.with_one_outsized),
            leave_one_out=_all_but(name, request.leave_one_out),
        )

    def receive(self, name: str, data: bytes) -> str | None:
        """Take a member's signed verdict. Returns why it was refused, or None if it was accepted.

        The caller vouches that ``name`` is the sender. Nothing in ``data`` is trusted.
        """
        if name not in self.waiting:
            return "it was not asked for"
        try:
            reply = self._open_reply(name, data)
        except RefusedError as refusal:
            self._replies[_Call(self.stage, name)] = None
            self._advance()
            return str(refusal)
        envelope = reply.envelope
        if envelope.phase != self.stage or envelope.sequence != self._context.request.number:
            return "late: it answers an earlier request"  # so its sender is still waited for
        self._replies[_Call(self.stage, name)] = reply
        self._advance()
        return None

    def wait(self, now: float, deadline: float, absent: Collection[str] = ()) -> list[str]:
        """Time out the ``absent``, and members that have had over ``deadline`` seconds.

        Returns their names. A member's time starts at the first call of this method that finds it
        waiting.
        """
        timed_out: list[str] = []
        while True:  # a time-out calls a reserve, who may be absent too
            overdue = []
            for name in self.waiting:
                since = self._waiting_since.setdefault(_Call(self.stage, name), now)
                if name in absent or now - since > deadline:
                    overdue.append(name)
            if not overdue:
                return timed_out
            self.time_out(overdue)
            timed_out += overdue

    def time_out(self, names: Sequence[str] = ()) -> None:
        """Stop waiting for ``names``, or for everyone if no names are given."""
        for name in names or self.waiting:
            self._replies[_Call(self.stage, name)] = None
        self._advance()

    def excuse_stragglers(self) -> None:
        """End the review if nobody has objected, and too few verdicts are due to change that."""
        verdicts = self._verdicts("review").values()
        is_all_clear = not any(verdict.harmful or verdict.confirmed for verdict in verdicts)
        is_settled = (
            self._has_enough_verdicts("review") and len(self.waiting) <= self._context.liars
        )
        if self.stage == "review" and is_all_clear and is_settled:
            self._calls = {
                call: note for call, note in self._calls.items() if call in self._replies
            }

    # The result

    def tally(self) -> Review:
        """Count the verdicts.

        It takes ``f + 1`` reviewers to uphold a claim or to veto an update, so liars alone can do
        neither. If the reviewers are a sample, ``liars`` stands for ``f`` here.
        """
        upheld = self._upheld_claims()
        harmful = self._vetoed_updates()
        search_was_due = self._context.auditors > 0
        claims_were_tested = not self._claims() or self._has_enough_verdicts("review")
        conclusive = claims_were_tested and self._has_enough_verdicts("search")
        return Review(
            draw=self._context.draw,
            searched=search_was_due and conclusive,
            inconclusive=search_was_due and not conclusive,
            duties=self._duties(upheld, harmful),
            upheld=upheld,
            harmful=harmful,
        )

    @property
    def unjudged(self) -> list[str]:
        """The senders of the outsized updates, if too few reviewers have answered to clear them.

        ``ReviewRequest`` defines *outsized*.
        """
        if self._has_enough_verdicts("review"):
            return []
        return list(self._context.request.with_one_outsized)

    def convicts(self, votes: int) -> bool:
        """Whether ``votes`` is more than all of the liars and one mistaken honest reviewer."""
        return votes > self._context.liars + 1

    def is_overwhelming(self, votes: int) -> bool:
        """Whether ``votes`` is over ``2f``, or in a sample of reviewers, over two thirds."""
        context = self._context
        if context.liars == context.f:
            return votes > 2 * context.f
        return self.convicts(votes) and 3 * votes > 2 * len(context.reviewers)

    def _upheld_claims(self) -> list[Upheld]:
        """The claims that more reviewers have reproduced than can be liars."""
        # For each claim: the reviewers that reproduced it, each with the members that it blames.
        confirmations: defaultdict[Claim, dict[str, set[str]]] = defaultdict(dict)
        for reviewer, verdict in self._verdicts("review").items():
            for confirmation in verdict.confirmed:
                confirmations[confirmation.claim][reviewer] = set(confirmation.blamed) - {reviewer}

        upheld = []
        for claim in self._claims():
            blame_by_reviewer = confirmations[claim]
            if len(blame_by_reviewer) > self._context.liars:
                blamed = self._convicted_members(blame_by_reviewer)
                upheld.append(Upheld(claim=claim, by=list(blame_by_reviewer), blamed=blamed))
        return upheld

    def _convicted_members(self, blame_by_reviewer: Mapping[str, set[str]]) -> dict[str, list[str]]:
        """The members that are convicted of one claim, each with its accusers.

        Blame is a finer judgement than a claim. So it takes one more vote, and also a majority of
        the other reviewers that gave a verdict.
        """
        voters = set(self._verdicts("review"))
        convicted = {}
        for accused in self._without_contribution:
            accusers = [name for name, blamed in blame_by_reviewer.items() if accused in blamed]
            is_majority = 2 * len(accusers) > len(voters - {accused})
            if self.convicts(len(accusers)) and is_majority:
                convicted[accused] = accusers
        return convicted

    def _vetoed_updates(self) -> dict[str, list[str]]:
        """The suspects to whom more reviewers object than can be liars, each with its objectors."""
        verdicts = self._verdicts("review")
        vetoed = {}
        for suspect in sorted(self._context.request.suspects):
            objectors = [
                reviewer
                for reviewer, verdict in verdicts.items()
                if reviewer != suspect and suspect in verdict.harmful
            ]
            if len(objectors) > self._context.liars:
                vetoed[suspect] = objectors
        return vetoed

    def _duties(self, upheld: Sequence[Upheld], vetoed: Collection[str]) -> list[Duty]:
        """The ledger's record of every call, with whether the result bears out its verdict."""
        upheld_claims = {entry.claim for entry in upheld}
        at_fault = set(vetoed)
        for entry in upheld:
            at_fault.update(entry.blamed)

        duties = []
        for call, note in self._calls.items():
            reply = self._replies.get(call)
            verdict = reply.verdict if reply else None
            duty = Duty(
                member=call.member,
                role=_ROLE_OF_STAGE[call.stage],
                why=note,
                outcome=_duty_outcome(verdict, upheld_claims, at_fault),
                envelope=reply.envelope if reply else None,
                verdict=verdict,
            )
            duties.append(duty)
        return duties

    def _has_enough_verdicts(self, stage: Stage) -> bool:
        """Whether so many have answered in ``stage`` that finding nothing means something.

        A full set of verdicts is not required if the hostile members alone could prevent it, by
        staying silent.
        """
        hostile = self._max_hostile(stage)
        if stage == "search":
            minimum = 1
            full_set = self._context.auditors
        else:
            minimum = hostile + 1
            full_set = 2 * hostile + 1  # so that honest reviewers are a majority
        needed = max(minimum, min(full_set, self._count_calls(stage) - hostile))
        return len(self._verdicts(stage)) >= needed

    # Calling members

    def _begin_stage(self, stage: Stage, wanted_verdicts: int) -> None:
        """Line up the members to call, with one reserve for each member that may be hostile."""
        context = self._context
        self.stage = stage
        self._wanted_verdicts = wanted_verdicts
        role = _ROLE_OF_STAGE[stage]
        order = calling_order(role, context.capabilities, context.strikes, context.draw)
        if stage == "review":
            order = {name: note for name, note in order.items() if name in context.reviewers}
        self._uncalled = list(order.items())[: wanted_verdicts + self._max_hostile(stage)]
        self._advance()

    def _advance(self) -> None:
        """Call as many members as the stage still needs. When the search is over, begin review."""
        while self._uncalled and self._needs_another_call():
            name, note = self._uncalled.pop(0)
            if self._count_calls(self.stage) >= self._wanted_verdicts:
                note += ", after another's time-out"
            self._calls[_Call(self.stage, name)] = note

        if self.stage == "search" and not self.waiting:
            if self._claims() or self._context.request.suspects:
                self._begin_stage("review", 3 * self._context.liars + 2)
            else:
                self._begin_stage("review", wanted_verdicts=0)

    def _needs_another_call(self) -> bool:
        return len(self.waiting) + len(self._verdicts(self.stage)) < self._wanted_verdicts

    def _count_calls(self, stage: Stage) -> int:
        return sum(call.stage == stage for call in self._calls)

    def _max_hostile(self, stage: Stage) -> int:
        """How many of the members that ``stage`` can call may be hostile."""
        return self.f if stage == "search" else self._context.liars

    # What has been received

    def _open_reply(self, name: str, data: bytes) -> _Reply:
        """Check that ``name`` has signed ``data`` for this run, or raise ``RefusedError``."""
        envelope, verdict = open_verdict(data, self._context.keys.get(name, ()))
        run, _, _stage = envelope.run.rpartition("/")
        if run != self._context.run or envelope.organisation != name:
            raise RefusedError("a replay: it was signed for another run or organisation")
        return _Reply(envelope, verdict)

    def _verdicts(self, stage: Stage) -> dict[str, Verdict]:
        """The valid verdicts of ``stage``, in the order of their senders' names."""
        verdicts = {}
        for call in sorted(self._calls):
            reply = self._replies.get(call)
            if reply and call.stage == stage:
                verdicts[call.member] = reply.verdict
        return verdicts

    def _claims(self) -> list[Claim]:
        """The claims from earlier reviews and from this search, with no repeats."""
        claims = list(self._context.request.claims)
        for verdict in self._verdicts("search").values():
            claims += verdict.found
        return list(dict.fromkeys(claims))

    @cached_property
    def _without_contribution(self) -> Mapping[str, bytes]:
        return self._context.make_without_contribution()


def _all_but(name: str, adapters: Mapping[str, bytes]) -> dict[str, bytes]:
    return {member: adapter for member, adapter in adapters.items() if member != name}


def _duty_outcome(verdict: Verdict | None, upheld_claims: set[Claim], at_fault: set[str]) -> str:
    """A duty is "done" if all that its verdict claims, and everyone it accuses, was borne out."""
    if verdict is None:
        return "no verdict"
    accused = set(verdict.harmful)
    for confirmation in verdict.confirmed:
        accused.update(confirmation.blamed)
    if upheld_claims.issuperset(verdict.found) and at_fault.issuperset(accused):
        return "done"
    return "not borne out"
