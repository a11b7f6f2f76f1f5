"""One step of a team: who is asked, what each member is told, and whose turn is carried out.

1. At the start, and after a mistake, the planner says what to do.
2. The executor, which is shown the plan, proposes a turn.
3. The reviewer, which is shown neither, proposes one too. If their calls are equal, those are made.
4. Otherwise the executor is asked again without the plan, and then a third member. Two equal votes
   decide, and ``_break_tie`` does if there are none.

``Step.run`` is a generator. It yields whom to ask and is sent the reply, so that a local model can
answer for many episodes in one batch. ``team.py`` drives it.
"""

import json
from collections.abc import Generator, Sequence
from typing import NamedTuple, TypeVar

from fedrobust.agents.context import exchanges, is_mistake
from fedrobust.agents.environments.tools import CUT, Call
from fedrobust.agents.episode import Episode, storable_calls
from fedrobust.agents.replies import UNREADABLE, Reply
from fedrobust.agents.teams import roles
from fedrobust.agents.trajectories import Contribution, Role
from fedrobust.errors import FedrobustError

T = TypeVar("T")

_PLAN_REQUEST = "You are the planner. Say in a few words what to do next."
_MAX_MESSAGE_CHARACTERS = 1000
_CLOSING_TEXT = "Done."


class Ask(NamedTuple):
    """A request to one member for the episode's next turn. ``message`` is shown after the goal."""

    member: str
    message: str


Asking = Generator[Ask, Reply | FedrobustError, T]
"""A generator that yields requests, is sent each reply or error, and finally returns a ``T``."""


class Step:
    """Decides an episode's next turn, and appends every answer to ``episode.contributions``."""

    def __init__(self, episode: Episode, members: Sequence[str], *, fixed: bool) -> None:
        """With ``fixed``, members keep their roles, and there is no vote."""
        self._members = members
        self._fixed = fixed
        self._has_calls_to_compare = bool(episode.tools) and len(members) > 1
        self._contributions = episode.contributions
        self._number = episode.turns
        self._mistaken_steps = [
            number
            for number, exchange in enumerate(exchanges(episode.messages))
            if is_mistake(exchange)
        ]
        self._errors: list[FedrobustError] = []

    def run(self) -> Asking[Reply]:
        """Return the turn to carry out. Raise an error only if no member could be reached."""
        earlier_count = len(self._contributions)
        if not self._has_calls_to_compare:
            reply = yield from self._poll()
        elif self._fixed:
            reply = yield from self._let_executor_decide((yield from self._get_plan()))
        else:
            reply = yield from self._vote((yield from self._get_plan()))
        if len(self._errors) == len(self._contributions) - earlier_count:
            raise self._errors[0]
        return reply

    def _poll(self) -> Asking[Reply]:
        """Take the commonest text, or the best-ranked member's. Nobody is shown another's."""
        answers = []
        for member in self._members:
            if answer := (yield from self._ask(member, "executor")):
                answers.append(answer)
        if not answers:
            return Reply("")
        texts = [answer.text for answer in answers]
        chosen = max(answers, key=lambda answer: texts.count(answer.text))
        chosen.outcome = "followed"
        return Reply(chosen.text, _calls_of(chosen))

    def _get_plan(self) -> Asking[Contribution | None]:
        """Ask for a new plan at the start and after a mistake. Otherwise keep the last plan."""
        planner = self._roles().get("planner")
        if not planner or roles.was_outvoted(planner, self._contributions):
            return None
        needs_new_plan = self._number == 0 or self._number - 1 in self._mistaken_steps
        if not needs_new_plan:
            return roles.current_plan(planner, self._contributions)
        plan = yield from self._ask(planner, "planner", _PLAN_REQUEST)
        if plan is None or CUT in plan.tools or UNREADABLE.name in plan.tools:
            return None
        plan.outcome = "planned"
        return plan

    def _let_executor_decide(self, plan: Contribution | None) -> Asking[Reply]:
        """With fixed roles, the executor hears any objection, and has the last word."""
        executor, reviewer = self._roles()["executor"], self._roles()["reviewer"]
        advice = _as_message(plan) if plan else ""
        proposal = yield from self._ask(executor, "executor", advice)
        if proposal is None:
            return Reply("")

        review = yield from self._ask(reviewer, "reviewer")
        if review and review.calls != proposal.calls:
            objection = _as_message(review)
            message = f"{advice}\n{objection}" if advice else objection
            revised = yield from self._ask(executor, "executor", message)
            if revised:  # an executor that is now silent keeps its first proposal
                proposal = revised

        proposal.outcome = "followed"
        if review and review.calls == proposal.calls:
            review.outcome = "followed"
        return Reply(proposal.text, _calls_of(proposal))

    def _vote(self, plan: Contribution | None) -> Asking[Reply]:
        """Collect up to three votes, of which the first is the executor's, and decide.

        The reviewer is shown no message, so no other member can steer both it and the executor.
        """
        proposal = yield from self._ask_role("executor", _as_message(plan) if plan else "")
        if proposal is None:
            return Reply("")
        votes = [proposal]
        review = yield from self._ask_role("reviewer")
        if review:
            votes.append(review)

        if review and review.calls != proposal.calls:
            if plan:  # the plan may have misled the executor, so it votes again without the plan
                unaided = yield from self._ask(proposal.member, "executor")
                if unaided:
                    votes[0] = unaided
            if votes[0].calls != review.calls:
                third = yield from self._ask_third_member(votes)
                if third:
                    votes.append(third)
        return (yield from self._decide(plan, proposal, votes))

    def _decide(
        self, plan: Contribution | None, proposal: Contribution, votes: Sequence[Contribution]
    ) -> Asking[Reply]:
        """Choose the turn, and record who was followed and who was outvoted.

        ``proposal`` is the executor's first answer. It is also ``votes[0]``, unless the executor
        has voted again without the plan.
        """
        all_calls = [vote.calls for vote in votes]
        majority = [vote for vote in votes if all_calls.count(vote.calls) > 1]
        if majority:
            chosen = majority[0]
        else:
            chosen = yield from self._break_tie(proposal, votes[1:])

        if proposal.calls == chosen.calls:
            proposal.outcome = "followed"
        for vote in votes:
            if vote.calls == chosen.calls:
                vote.outcome = "followed"
            elif majority:
                vote.outcome = "outvoted"

        # If the executor chose the winning turn only without the plan, the planner is outvoted.
        if plan and majority and chosen is votes[0] and proposal.calls != chosen.calls:
            outvoted = plan.model_copy(update={"step": self._number, "outcome": "outvoted"})
            self._contributions.append(outvoted)

        # Every member reads a turn's text, and it may be trained on, so it needs two authors too.
        if sum(vote.text == chosen.text for vote in majority) > 1:
            return Reply(chosen.text, _calls_of(chosen))
        return Reply("" if chosen.calls else _CLOSING_TEXT, _calls_of(chosen))

    def _break_tie(
        self, proposal: Contribution, other_votes: Sequence[Contribution]
    ) -> Asking[Contribution]:
        """Choose a turn when no two votes are equal.

        The executor is shown a rival turn with the same tools, and may give way to it. It has then
        read that turn, so this is no second vote: nobody is outvoted, and no text is kept.
        Otherwise the choice is the first turn whose tools another also chose, or the executor's.
        """
        rivals = [
            vote
            for vote in other_votes
            if vote.tools == proposal.tools
            and not roles.was_outvoted(vote.member, self._contributions)
        ]
        is_still_executor = self._roles().get("executor") == proposal.member
        if rivals and rivals[0].calls != proposal.calls and is_still_executor:
            revised = yield from self._ask(proposal.member, "executor", _as_message(rivals[0]))
            if revised and revised.calls == rivals[0].calls:
                revised.outcome = "followed"
                return rivals[0]

        turns = [proposal, *other_votes]
        all_tools = [turn.tools for turn in turns]
        return next((turn for turn in turns if all_tools.count(turn.tools) > 1), proposal)

    def _ask_role(self, role: Role, message: str = "") -> Asking[Contribution | None]:
        """Ask whoever has ``role``. A silent member loses the role at once, to the next in line."""
        while True:
            member = self._roles().get(role)
            if not member:
                return None
            answer = yield from self._ask(member, role, message)
            if answer:
                return answer

    def _ask_third_member(self, votes: Sequence[Contribution]) -> Asking[Contribution | None]:
        """Ask a member that has not voted: the planner, unless a voter has since fallen silent."""
        voters = {vote.member for vote in votes}
        while True:
            others = [member for member in self._roles().values() if member not in voters]
            if not others:
                return None
            answer = yield from self._ask(others[0], "planner")
            if answer:
                return answer

    def _ask(self, member: str, role: Role, message: str = "") -> Asking[Contribution | None]:
        """Ask one member, and record its answer. Return None if it is silent or unreachable."""
        contribution = Contribution(step=self._number, member=member, role=role, message=message)
        reply = yield Ask(member, message)
        if isinstance(reply, FedrobustError):
            self._errors.append(reply)
            contribution.text = str(reply)
            contribution.outcome = "silent"
        elif reply.calls or reply.text.strip():
            contribution.text = reply.text
            contribution.calls = storable_calls(reply.calls)
        else:
            contribution.outcome = "silent"
        self._contributions.append(contribution)
        return None if contribution.outcome == "silent" else contribution

    def _roles(self) -> dict[Role, str]:
        """Who has each role at this moment. That can change with every answer."""
        if self._fixed:
            return roles.fixed_roles(self._members)
        return roles.earned_roles(
            self._members, self._contributions, self._number, self._mistaken_steps
        )


def _calls_of(contribution: Contribution) -> list[Call]:
    return [Call(call.name, call.arguments) for call in contribution.calls]


def _as_message(contribution: Contribution) -> str:
    """Word one member's answer as a message for another.

    The calls are included, since a model that is tuned to act answers any request with calls.
    """
    parts = [contribution.text]
    for call in contribution.calls:
        parts.append(f"{call.name} {json.dumps(call.arguments, ensure_ascii=False)}")
    message = f"The {contribution.role} says: {' '.join(parts).strip()}"
    return message[:_MAX_MESSAGE_CHARACTERS]
