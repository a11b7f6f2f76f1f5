"""One step of a team: who is asked, what each is told, and whose turn is carried out.

A step is a generator. It yields whom to ask and is sent the reply, so that a local model can answer
for many episodes in one batch.
"""

import json
from collections.abc import Generator, Sequence
from typing import NamedTuple, TypeVar

from fedrobust.agents.context import exchanges, is_mistake
from fedrobust.agents.environments.tools import CUT, Call
from fedrobust.agents.episode import Episode, plain_calls
from fedrobust.agents.replies import UNREADABLE, Reply
from fedrobust.agents.teams import roles
from fedrobust.agents.trajectories import Contribution, Role
from fedrobust.errors import FedrobustError

T = TypeVar("T")

_PLAN_REQUEST = "You are the planner. Say in a few words what to do next."
_MOST_MESSAGE = 1000
_CLOSING = "Done."


class Ask(NamedTuple):
    """A member is asked for the episode's next turn, with a message after the goal."""

    member: str
    message: str


Asking = Generator[Ask, Reply | FedrobustError, T]


class Step:
    """It adds what each member says to ``episode.record``."""

    def __init__(self, episode: Episode, members: Sequence[str], *, fixed: bool) -> None:
        self._members, self._fixed = members, fixed
        self._record, self._number = episode.record, episode.turns
        done = enumerate(exchanges(episode.messages))
        self._failed = [number for number, exchange in done if is_mistake(exchange)]
        self._errors: list[FedrobustError] = []

    def run(self) -> Asking[Reply]:
        """The turn to carry out. An error is raised only if no member could be reached."""
        begun = len(self._record)
        self._plan = yield from self._planned()
        advice = _message(self._plan) if self._plan else ""
        reply = yield from (self._unchecked(advice) if self._fixed else self._voted(advice))
        if len(self._errors) == len(self._record) - begun:
            raise self._errors[0]
        return reply

    def _planned(self) -> Asking[Contribution | None]:
        """The planner speaks at the start, and after a mistake."""
        planner = self._roles().get("planner")
        if not (planner and roles.is_heard(planner, self._record)):
            return None
        if self._number and self._number - 1 not in self._failed:
            return roles.standing_plan(planner, self._record)
        plan = yield from self._ask(planner, "planner", _PLAN_REQUEST)
        if not plan or {CUT, UNREADABLE.name} & {*plan.tools}:
            return None
        plan.outcome = "planned"
        return plan

    def _unchecked(self, advice: str) -> Asking[Reply]:
        """The executor has the last word, after it has heard any objection."""
        own = self._roles()
        if not (acted := (yield from self._ask(own["executor"], "executor", advice))):
            return Reply("")
        review = yield from self._ask(own["reviewer"], "reviewer")
        if review and review.calls != acted.calls:
            told = "\n".join(filter(None, [advice, _message(review)]))
            acted = (yield from self._ask(own["executor"], "executor", told)) or acted
        for each in (each for each in (acted, review) if each and each.calls == acted.calls):
            each.outcome = "followed"
        return Reply(acted.text, _calls(acted))

    def _voted(self, advice: str) -> Asking[Reply]:
        """The reviewer reads no message, so no other member can steer both it and the executor."""
        if not (acted := (yield from self._ask_holder("executor", advice))):
            return Reply("")
        votes = [acted]
        if review := (yield from self._ask_holder("reviewer")):
            votes.append(review)
        if review and review.calls != acted.calls:
            if advice and (unaided := (yield from self._ask(acted.member, "executor"))):
                votes[0] = unaided
            if votes[0].calls != review.calls and (third := (yield from self._ask_third(votes))):
                votes.append(third)
        return (yield from self._decided(acted, votes))

    def _decided(self, acted: Contribution, votes: Sequence[Contribution]) -> Asking[Reply]:
        """Two equal votes decide."""
        agreed = [each for each in votes if sum(each.calls == own.calls for own in votes) > 1]
        chosen = agreed[0] if agreed else (yield from self._tie_broken(acted, votes[1:]))
        for each in (acted, *votes):
            if each.calls == chosen.calls:
                each.outcome = "followed"
            elif agreed and any(each is own for own in votes):
                each.outcome = "outvoted"
        if self._plan and agreed and chosen is votes[0] and acted.calls != chosen.calls:
            misleading = {"step": self._number, "outcome": "outvoted"}
            self._record.append(self._plan.model_copy(update=misleading))
        # A turn's text is read by everybody, and may be trained on, so it needs two authors too.
        if sum(each.text == chosen.text for each in agreed) > 1:
            return Reply(chosen.text, _calls(chosen))
        return Reply("" if chosen.calls else _CLOSING, _calls(chosen))

    def _tie_broken(
        self, acted: Contribution, others: Sequence[Contribution]
    ) -> Asking[Contribution]:
        """The first turn whose tools another also chose, unless the executor gives way to another.

        It has then read that turn, so it adds no vote: nobody is outvoted, and no text is kept.
        """
        rivals = (each for each in others if each.tools == acted.tools)
        rival = next((each for each in rivals if roles.is_heard(each.member, self._record)), None)
        if rival and rival.calls != acted.calls and self._roles().get("executor") == acted.member:
            again = yield from self._ask(acted.member, "executor", _message(rival))
            if again and again.calls == rival.calls:
                again.outcome = "followed"
                return rival
        turns = [acted, *others]
        alike = (each for each in turns if sum(each.tools == own.tools for own in turns) > 1)
        return next(alike, acted)

    def _ask_holder(self, role: Role, message: str = "") -> Asking[Contribution | None]:
        """A silent member's role passes on at once."""
        while name := self._roles().get(role):
            if said := (yield from self._ask(name, role, message)):
                return said
        return None

    def _ask_third(self, votes: Sequence[Contribution]) -> Asking[Contribution | None]:
        """Whoever has not voted, which is the planner unless a voter has since fallen silent."""
        voted = {each.member for each in votes}
        while name := next((n for n in self._roles().values() if n not in voted), None):
            if said := (yield from self._ask(name, "planner")):
                return said
        return None

    def _ask(self, member: str, role: Role, message: str = "") -> Asking[Contribution | None]:
        said = Contribution(step=self._number, member=member, role=role, message=message)
        if isinstance(reply := (yield Ask(member, message)), FedrobustError):
            self._errors.append(reply)
            said.text, said.outcome = str(reply), "silent"
        elif reply.calls or reply.text.strip():
            said.text, said.calls = reply.text, plain_calls(reply.calls)
        else:
            said.outcome = "silent"
        self._record.append(said)
        return None if said.outcome == "silent" else said

    def _roles(self) -> dict[Role, str]:
        if self._fixed:
            return roles.fixed_roles(self._members)
        return roles.earned_roles(self._members, self._record, self._number, self._failed)


def _calls(said: Contribution) -> list[Call]:
    return [Call(each.name, each.arguments) for each in said.calls]


def _message(said: Contribution) -> str:
    """A model that was tuned to act answers with calls, whatever it is asked."""
    calls = (f"{c.name} {json.dumps(c.arguments, ensure_ascii=False)}" for c in said.calls)
    return f"The {said.role} says: {' '.join([said.text, *calls]).strip()}"[:_MOST_MESSAGE]
