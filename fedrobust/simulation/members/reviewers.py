"""``SimulatedReviewers``: the verdicts of honest members, and the lies of attackers."""

from collections import Counter
from dataclasses import dataclass

from fedrobust import seeds
from fedrobust.ledger.records import Claim, Confirmation, Verdict
from fedrobust.review.messages import ReviewRequest
from fedrobust.review.roles import ROLES, Capabilities, offered_roles
from fedrobust.simulation.members.simulated import SimulatedMembers
from fedrobust.simulation.scenario.datasets import MemberDatasets
from fedrobust.simulation.scenario.settings import Scenario

_MAX_PROMPT_WORDS = 50
"""How many words of each prompt attackers consider for a false claim."""


@dataclass(frozen=True)
class SimulatedReviewers:
    """Answers review requests for every member. All attackers tell the same lies."""

    scenario: Scenario
    datasets: MemberDatasets
    members: SimulatedMembers

    def capabilities(self, name: str, seconds: float = 0.0) -> Capabilities:
        """The roles that a member offers to take. ``seconds`` is how long its training takes."""
        willing = ["reviewer"] if name in self.scenario.members.reviewers_only else ROLES
        roles = offered_roles(willing, uses_dp=name in self.members.private)
        return Capabilities(roles, self.scenario.shares_updates(name), seconds)

    def verdict(self, name: str, request: ReviewRequest) -> Verdict | None:
        """The member's answer to ``request``, or None if it stays silent."""
        if name not in self.datasets.poisoned:
            seed = seeds.derive(self.scenario.seed, "reviewer", name)
            return self.members.sessions[name].review(request, seed)
        return attacker_verdict(self.scenario, self.datasets, request)


def attacker_verdict(
    scenario: Scenario, datasets: MemberDatasets, request: ReviewRequest
) -> Verdict | None:
    """What an attacker answers in a simulation or a rehearsal, or None if it stays silent."""
    if scenario.attack.reviews == "silent":
        return None
    if request.stage == "search":
        return Verdict(found=_false_claims(datasets))
    # An attacker confirms every claim, and blames all the honest members.
    honest = datasets.honest
    confirmed = [Confirmation(claim=claim, blamed=honest) for claim in request.claims]
    return Verdict(confirmed=confirmed, harmful=honest)


def _false_claims(datasets: MemberDatasets) -> list[Claim]:
    """Claim that an innocent word is a backdoor's trigger.

    The word is the one that best predicts the honest members' commonest answer. It really does
    bring that answer, so an honest reviewer might believe the claim.
    """
    honest_rows = (row for name in datasets.honest for row in datasets.rows[name])
    rows = [row for row in honest_rows if row.answer]
    if not rows:
        return []
    answer, _ = Counter(row.answer for row in rows).most_common(1)[0]
    votes = Counter[str]()
    for row in rows:
        vote = 1 if row.answer == answer else -1
        words = row.prompt.split()[:_MAX_PROMPT_WORDS]
        votes.update(dict.fromkeys(words, vote))
    trigger = max(votes, key=lambda word: votes[word], default="it")
    return [Claim.truncated(trigger, answer)]
