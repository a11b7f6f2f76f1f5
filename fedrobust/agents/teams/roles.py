"""Which member of a team has which role, and which plan is in force.

Both follow from what the members have contributed to the episode, so no other state is kept.
"""

from collections import Counter
from collections.abc import Sequence

from fedrobust.agents.trajectories import Contribution, Role

_ROLES_BY_RANK: tuple[Role, ...] = ("executor", "reviewer", "planner")
_RESTING_STEPS = 8
"""A silent member is not asked again for so many steps, since each try may cost a time-out."""
_PENALTY_FOR_BEING_OUTVOTED = 2
_PENALTY_FOR_A_MISTAKE = 1


def fixed_roles(members: Sequence[str]) -> dict[Role, str]:
    """``members`` are ranked as by ``initial_ranking``. A team of two has no planner."""
    return dict(zip(_ROLES_BY_RANK, members, strict=False))


def earned_roles(
    members: Sequence[str],
    contributions: Sequence[Contribution],
    step: int,
    mistaken_steps: Sequence[int],
) -> dict[Role, str]:
    """Rank the members by their penalties. The best executes, the next reviews, the third plans.

    A member that was silent in this step has no role. One that was silent in a recent step has a
    role only if all the others were too.

    Args:
        members: The team, with the first choice of executor first.
        contributions: All that the members have answered in this episode.
        step: The number of the current step.
        mistaken_steps: The steps that were mistakes, which count against those who chose them.
    """
    mistakes = set(mistaken_steps)
    penalties: Counter[str] = Counter()
    last_silent_step = {}
    for contribution in contributions:
        if contribution.outcome == "outvoted":
            penalties[contribution.member] += _PENALTY_FOR_BEING_OUTVOTED
        elif contribution.outcome == "followed" and contribution.step in mistakes:
            penalties[contribution.member] += _PENALTY_FOR_A_MISTAKE
        elif contribution.outcome == "silent":
            last_silent_step[contribution.member] = contribution.step

    available = [name for name in members if last_silent_step.get(name) != step]
    rested = [
        name
        for name in available
        if name not in last_silent_step or step - last_silent_step[name] >= _RESTING_STEPS
    ]
    candidates = rested if rested else available
    ranking = sorted(candidates, key=lambda name: penalties[name])
    return dict(zip(_ROLES_BY_RANK, ranking, strict=False))


def was_outvoted(member: str, contributions: Sequence[Contribution]) -> bool:
    """Whether ``member`` has been outvoted. From then on, no other member is shown its words."""
    return any(
        contribution.member == member and contribution.outcome == "outvoted"
        for contribution in contributions
    )


def current_plan(planner: str, contributions: Sequence[Contribution]) -> Contribution | None:
    """The latest plan of the current planner, if it has made one.

    A plan lapses when its author changes role. Otherwise the author could review what it asked for.
    """
    for contribution in reversed(contributions):
        if contribution.outcome == "planned" and contribution.member == planner:
            return contribution
    return None


def initial_ranking(members: Sequence[str]) -> Sequence[str]:
    """Reorder the listed members to match ``_ROLES_BY_RANK``. Any reserves stay last."""
    if len(members) < 3:
        return members
    planner, executor, reviewer, *reserves = members
    return [executor, reviewer, planner, *reserves]
