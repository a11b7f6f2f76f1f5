"""``fedrobust env turns``: a file of training rows from a team's trajectories."""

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
    """Returns how many. If there are none, nothing is written."""
    if role is not None and role not in get_args(Role):
        raise InputError(f"There is no role {quote(role)}. {suggest(role, get_args(Role))}")
    require_json_lines_name(out)
    output = output_file(out, inputs=[file])
    budget, members, count = context or LOCAL_CONTEXT, set[str](), 0
    with output.writing() as written:
        for each in read_trajectories(file):
            members.update(said.member for said in each.team or ())
            for said, row in role_rows(each, budget, schemas=schemas) if each.success else ():
                if role in (None, said.role) and member in (None, said.member):
                    written.write(f"{row.to_json()}\n".encode())
                    count += 1
        if not members:
            raise InputError(
                f"{file} has no team's episodes. Write some with `env rollout --team`."
            )
        if member is not None and member not in members:
            raise InputError(f"{file} has no member {quote(member)}. {suggest(member, members)}")
        if not count:
            raise InputError(
                f"No such turn in {file} was part of a success. Roll out more episodes, or leave "
                "out --role or --member."
            )
    return count
