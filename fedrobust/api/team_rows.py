"""``fedrobust env turns``: write a file of training rows from a team's trajectories."""

from pathlib import Path
from typing import get_args

from fedrobust.agents.config import LOCAL_CONTEXT
from fedrobust.agents.teams.rows import role_rows
from fedrobust.agents.trajectories import Role, read_trajectories
from fedrobust.data.samples import require_json_lines_name
from fedrobust.errors import InputError, quote, suggest
from fedrobust.outputs import output_file


def write_team_rows(
    file: Path,
    out: Path,
    *,
    role: str | None,
    member: str | None,
    context: int | None,
    schemas: bool,
) -> int:
    """Write the turns that served the team's successes to ``out``, and return how many there are.

    If there are none, an ``InputError`` says why, and nothing is written.

    Args:
        file: The team's trajectories.
        out: The JSON Lines file to write.
        role: If given, only turns in this role are written.
        member: If given, only this member's turns are written.
        context: The tokens that a row shows before its turn. By default, a local model's context.
        schemas: Whether the rows show the tools' whole schemas.
    """
    if role is not None and role not in get_args(Role):
        raise InputError(f"There is no role {quote(role)}. {suggest(role, get_args(Role))}")
    require_json_lines_name(out)
    budget = context or LOCAL_CONTEXT
    members: set[str] = set()
    count = 0
    with output_file(out, inputs=[file]).writing() as output:
        for trajectory in read_trajectories(file):
            members.update(contribution.member for contribution in trajectory.team or ())
            if not trajectory.success:
                continue
            for contribution, row in role_rows(trajectory, budget, schemas=schemas):
                if role in (None, contribution.role) and member in (None, contribution.member):
                    output.write(f"{row.to_json()}\n".encode())
                    count += 1

        # These errors are raised inside the block, so that no file is left behind.
        if not members:
            raise InputError(
                f"{file} has no team's episodes. Write some with `env rollout --team`."
            )
        if member is not None and member not in members:
            raise InputError(f"{file} has no member {quote(member)}. {suggest(member, members)}")
        if count == 0:
            raise InputError(
                f"No such turn in {file} was part of a success. Roll out more episodes, or leave "
                "out --role or --member."
            )
    return count
