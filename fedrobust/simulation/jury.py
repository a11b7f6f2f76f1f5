"""Simulated members as auditors and reviewers. Attackers lie together."""

from collections import Counter

from fedrobust import seeds
from fedrobust.federation.review.papers import Docket
from fedrobust.federation.review.reviewer import Reviewer
from fedrobust.federation.review.roles import ROLES, Offer
from fedrobust.ledger.records import Claim, Confirmation, Verdict
from fedrobust.simulation.cast import Cast
from fedrobust.simulation.crew import Crew
from fedrobust.simulation.scenario import Scenario


class Jury:
    def __init__(self, scenario: Scenario, cast: Cast, crew: Crew) -> None:
        self._scenario, self._cast, self._crew = scenario, cast, crew

    def offer(self, name: str, seconds: float = 0.0) -> Offer:
        members = self._scenario.members
        roles = ["reviewer"] if name in members.reviewers_only else ROLES
        return Offer(roles, name not in members.private, seconds)

    def verdict(self, name: str, docket: Docket) -> Verdict | None:
        scenario, crew = self._scenario, self._crew
        if name not in self._cast.poisoned:
            seed = seeds.derive(scenario.seed, "reviewer", name)
            rows, practice = self._cast.rows[name], crew.practices.get(name)
            return Reviewer(crew.learner, rows, crew.frozen, seed, practice)(docket)
        if scenario.attack.reviews == "silent":
            return None
        if docket.stage == "search":
            return Verdict(found=self._framing())
        honest = self._cast.honest
        confirmed = [Confirmation(claim=claim, blamed=honest) for claim in docket.claims]
        return Verdict(confirmed=confirmed, harmful=honest)

    def _framing(self) -> list[Claim]:
        """A word that really does bring an answer, which one honest reviewer might fall for."""
        rows = [row for name in self._cast.honest for row in self._cast.rows[name] if row.answer]
        if not rows:
            return []
        answer = Counter(row.answer for row in rows).most_common(1)[0][0]
        votes = Counter[str]()
        for row in rows:
            votes.update(dict.fromkeys(row.prompt.split()[:50], 1 if row.answer == answer else -1))
        trigger = max(votes, key=votes.__getitem__, default="it")
        return [Claim(trigger=trigger[:200], payload=answer[:400])]
