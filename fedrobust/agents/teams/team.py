"""``Team``: a policy whose turns come from several members, each of which is a policy too."""

import copy
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from fedrobust.agents.episode import Author, Episode
from fedrobust.agents.policies import Policy
from fedrobust.agents.replies import Reply
from fedrobust.agents.teams.protocol import Ask, Step
from fedrobust.agents.teams.roles import initial_ranking
from fedrobust.agents.teams.skills import Skills
from fedrobust.errors import FedrobustError


class Team(Policy):
    """``members`` begin as planner, executor and reviewer, in that order. Others are reserves.

    With ``fixed`` they keep those roles. With ``skills``, each subtask goes only to those who are
    capable of it, and the best of them executes. An episode's ``memory`` holds each member's.
    """

    def __init__(
        self, members: Mapping[str, Policy], *, fixed: bool = False, skills: Skills | None = None
    ) -> None:
        self.author = Author(f"team of {', '.join(members)}")
        self.batched = any(policy.batched for policy in members.values())
        self._members = members
        self._fixed = fixed
        self._skills = skills

    def act(self, episodes: Sequence[Episode]) -> list[Reply]:
        """Run a ``Step`` for each episode. Requests to the same member are answered together."""
        steps = {episode: self._step(episode).run() for episode in episodes}
        pending = {episode: next(step) for episode, step in steps.items()}
        decided: dict[Episode, Reply] = {}
        while pending:
            member = next(iter(pending.values())).member  # of the oldest request
            batch = {episode: ask for episode, ask in pending.items() if ask.member == member}
            for episode, reply in zip(batch, self._ask_member(member, batch), strict=True):
                del pending[episode]
                try:
                    pending[episode] = steps[episode].send(reply)
                except StopIteration as finished:
                    decided[episode] = finished.value
        return [decided[episode] for episode in episodes]

    def _step(self, episode: Episode) -> Step:
        ranking = initial_ranking(list(self._members))
        if self._skills:
            ranking = self._skills.capable(episode.environment.kind())
        return Step(episode, ranking, fixed=self._fixed)

    def _ask_member(
        self, member: str, requests: Mapping[Episode, Ask]
    ) -> Sequence[Reply | FedrobustError]:
        """Have one member answer ``requests``: in one batch if it can, and otherwise on threads."""
        policy = self._members[member]
        views = [_member_view(episode, ask) for episode, ask in requests.items()]
        replies: Sequence[Reply | FedrobustError]
        if policy.batched:
            replies = policy.act(views)
        else:
            with ThreadPoolExecutor(len(views)) as threads:
                replies = list(threads.map(partial(_reply_or_error, policy), views))
        for episode, view in zip(requests, views, strict=True):
            episode.memory = {**(episode.memory or {}), member: view.memory}
        return replies


def _member_view(episode: Episode, ask: Ask) -> Episode:
    """A copy of the episode for one member, with that member's memory and the message for it."""
    view = copy.copy(episode)
    view.context = episode.context.with_message(ask.message)
    view.memory = (episode.memory or {}).get(ask.member)
    return view


def _reply_or_error(policy: Policy, view: Episode) -> Reply | FedrobustError:
    """Errors are returned, since another organisation's endpoint may be down or answer nonsense."""
    try:
        return policy.act([view])[0]
    except FedrobustError as error:
        return error
