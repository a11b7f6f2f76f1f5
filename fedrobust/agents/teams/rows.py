"""A team's trajectories as training rows: each member's turn, after just what that member saw."""

from collections import defaultdict
from collections.abc import Iterator

from fedrobust.agents.context import Context, exchanges, is_mistake, shown, untrained
from fedrobust.agents.episode import assistant_turn
from fedrobust.agents.teams.roles import is_heard
from fedrobust.agents.trajectories import Contribution, Trajectory
from fedrobust.data.samples import Sample


def role_rows(
    trajectory: Trajectory, budget: int, *, schemas: bool
) -> Iterator[tuple[Contribution, Sample]]:
    """The plans that stood, and the turns that were carried out with no mistake.

    A turn has the text that the team kept, since right calls can come with an injected order.
    """
    record, by_step = trajectory.team or (), defaultdict(list)
    for said in record:
        by_step[said.step].append(said)
    context = Context(trajectory.messages[0]["content"], budget)
    for step, exchange in enumerate(exchanges(trajectory.messages)):
        for said in by_step[step]:
            stood = said.outcome == "planned" and is_heard(said.member, record)
            if not (stood or (said.outcome == "followed" and not is_mistake(exchange))):
                continue
            seen = context.with_message(said.message).messages
            text = said.text if stood else exchange[0]["content"]
            messages = [*untrained(seen, len(seen)), assistant_turn(step, text, said.calls)]
            yield said, shown(messages, trajectory.tools, schemas=schemas)
        context.add(exchange)
