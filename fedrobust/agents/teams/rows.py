"""A team's trajectories as training rows: each member's turn, after just what that member saw."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from fedrobust.agents.context import Context, Exchange, exchanges, is_mistake, shown, untrained
from fedrobust.agents.episode import assistant_turn
from fedrobust.agents.teams.roles import is_heard
from fedrobust.agents.trajectories import Contribution, Trajectory
from fedrobust.data.samples import Message, Sample


def role_rows(
    trajectory: Trajectory, budget: int, *, schemas: bool
) -> Iterator[tuple[Contribution, Sample]]:
    """The plans that stood, and the turns that were carried out with no mistake.

    A turn has the calls that ``env verify`` checks. It has its member's text only if the team kept
    that, since right calls can come with an injected order.
    """
    record, by_step = trajectory.team or (), defaultdict(list)
    for said in record:
        by_step[said.step].append(said)
    context = Context(trajectory.messages[0]["content"], budget)
    for step, exchange in enumerate(exchanges(trajectory.messages)):
        for said in by_step[step]:
            if turn := _trained(said, exchange, record):
                seen = context.with_message(said.message).messages
                messages = [*untrained(seen, len(seen)), turn]
                yield said, shown(messages, trajectory.tools, schemas=schemas)
        context.add(exchange)


def _trained(
    said: Contribution, exchange: Exchange, record: Sequence[Contribution]
) -> Message | None:
    if said.outcome == "planned" and is_heard(said.member, record):
        return assistant_turn(said.step, said.text, said.calls)
    if said.outcome != "followed" or is_mistake(exchange):
        return None
    if (kept := exchange[0])["content"] == said.text:
        return kept
    return {**kept, "content": ""} if kept.get("tool_calls") else None
