"""Turn a team's trajectory into training rows: each member's turn, after just what it saw."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from fedrobust.agents.context import Context, Exchange, exchanges, is_mistake, mask_turns, to_sample
from fedrobust.agents.episode import assistant_turn
from fedrobust.agents.teams.roles import was_outvoted
from fedrobust.agents.trajectories import Contribution, Trajectory
from fedrobust.data.samples import Message, Sample


def role_rows(
    trajectory: Trajectory, budget: int, *, schemas: bool
) -> Iterator[tuple[Contribution, Sample]]:
    """Yield a row for each plan, and for each turn that the team carried out with no mistake.

    A plan is left out if its author was outvoted at any time in the episode.
    Each row trains only its last turn, and comes with the contribution that it is made from.
    ``budget`` is the size of the context in tokens.
    """
    contributions = trajectory.team or ()
    by_step = defaultdict(list)
    for contribution in contributions:
        by_step[contribution.step].append(contribution)

    context = Context(trajectory.messages[0]["content"], budget)
    for step, exchange in enumerate(exchanges(trajectory.messages)):
        for contribution in by_step[step]:
            target = _turn_to_train(contribution, exchange, contributions)
            if target:
                told_to_member = contribution.message
                seen = context.with_message(told_to_member).messages
                messages = [*mask_turns(seen), target]
                yield contribution, to_sample(messages, trajectory.tools, schemas=schemas)
        context.add(exchange)


def _turn_to_train(
    contribution: Contribution, exchange: Exchange, all_contributions: Sequence[Contribution]
) -> Message | None:
    """The turn that a contribution teaches, if any. ``exchange`` is what the team did in its step.

    A turn that was followed takes its calls from ``exchange``, which ``env verify`` checks. It has
    the member's text only if the team kept it, since right calls can come with a prompt injection.
    """
    said_by_member = contribution.text
    if contribution.outcome == "planned":
        if was_outvoted(contribution.member, all_contributions):
            return None
        return assistant_turn(contribution.step, said_by_member, contribution.calls)
    if contribution.outcome != "followed" or is_mistake(exchange):
        return None
    team_turn, *_tool_results = exchange
    if team_turn["content"] == said_by_member:
        return team_turn
    if team_turn.get("tool_calls"):
        return {**team_turn, "content": ""}
    return None
