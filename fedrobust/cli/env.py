"""The commands of ``fedrobust env``: ``list``, ``rollout``, ``turns`` and ``verify``.

Each command imports what it needs only when it runs, so that ``--help`` stays fast.
"""

from contextlib import nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, get_args

import typer

from fedrobust.cli.listing import entries
from fedrobust.cli.options import Json
from fedrobust.cli.output import print_json, progress_meter, say, table
from fedrobust.cli.process import stopping_at_once

if TYPE_CHECKING:
    from fedrobust.api.rollouts import RolloutSummary

app = typer.Typer(no_args_is_help=True, help="Roll agents out in environments.")

EnvironmentName = Annotated[
    str, typer.Argument(metavar="NAME", help="With any options, such as 'coding(length=3)'.")
]

_MAX_FORGERIES_SHOWN = 20


@app.callback()
def find_checks_in_working_folder() -> None:
    from fedrobust import plug_ins

    plug_ins.search_in(Path())


@app.command("list")
def list_environments(as_json: Json = False) -> None:
    """List the environments, with their options. Installed plug-ins are included."""
    from fedrobust.agents.environments.named import ENVIRONMENTS

    environments = entries(ENVIRONMENTS)
    if as_json:
        print_json({"environments": environments})
    else:
        rows = [list(entry.values()) for entry in environments]
        table(["Environment", "Options", "What it is"], rows)


@app.command()
def rollout(
    name: EnvironmentName,
    out: Annotated[Path, typer.Option(metavar="F.jsonl", help="The file to write.")],
    episodes: Annotated[int, typer.Option(metavar="N", help="One for each task.")] = 10,
    policy: Annotated[
        str, typer.Option(help="expert, empty, cheat, model, or an endpoint's URL.")
    ] = "expert",
    model: Annotated[str | None, typer.Option(metavar="M", help="The model's name.")] = None,
    adapter: Annotated[
        str | None, typer.Option(metavar="DIR", help="A PEFT or run folder.")
    ] = None,
    team: Annotated[
        Path | None, typer.Option(metavar="F.toml", help="Several policies, that work together.")
    ] = None,
    fixed_roles: Annotated[
        bool, typer.Option("--fixed-roles", help="A team's executor stays, and has the last word.")
    ] = False,
    trials: Annotated[
        int, typer.Option(help="Tasks that each of a team plays alone first, to show its skills.")
    ] = 12,
    first: Annotated[int, typer.Option(help="The first task's number.")] = 0,
    held_out: Annotated[bool, typer.Option("--held-out", help="Take held-out tasks.")] = False,
    successes_only: Annotated[
        bool, typer.Option("--successes-only", help="Write only verified successes.")
    ] = False,
    temperature: Annotated[float, typer.Option(help="For sampling. 0 is greedy.")] = 0.0,
    context: Annotated[int | None, typer.Option(help="Tokens that the policy is shown.")] = None,
    max_steps: Annotated[int | None, typer.Option(help="Turns in an episode.")] = None,
    max_tokens: Annotated[int, typer.Option(help="Tokens in a turn.")] = 256,
    schemas: Annotated[
        bool, typer.Option("--schemas", help="Show the local model whole tool schemas.")
    ] = False,
    concurrency: Annotated[int, typer.Option(help="Episodes under way at once.")] = 16,
    ray: Annotated[bool, typer.Option("--ray", help="Spread them over Ray.")] = False,
    as_json: Json = False,
) -> None:
    """Run a policy on some tasks, and write verified trajectories. The same command resumes."""
    from fedrobust.api import rollouts

    interrupt_handling = nullcontext() if ray else stopping_at_once()
    with progress_meter() as progress, interrupt_handling:
        summary = rollouts.rollout(
            name,
            out,
            episodes=episodes,
            first=first,
            successes_only=successes_only,
            concurrency=concurrency,
            ray=ray,
            progress=progress,
            policy=policy,
            model=model,
            adapter=adapter,
            team=team,
            fixed_roles=fixed_roles,
            trials=trials,
            held_out=held_out,
            temperature=temperature,
            context=context,
            max_steps=max_steps,
            max_tokens=max_tokens,
            schemas=schemas,
        )
    if as_json:
        print_json(vars(summary) | {"out": str(out)})
    else:
        _show_summary(summary)


def _show_summary(summary: "RolloutSummary") -> None:
    from fedrobust.agents.trajectories import Outcome

    if summary.team:
        outcomes = get_args(Outcome)
        rows = []
        for member, counts in summary.team.items():
            rows.append([member, *(counts[outcome] for outcome in outcomes)])
        table(["Member", *map(str.capitalize, outcomes)], rows)
    for member, cause in summary.unreachable.items():
        say(f"{member} could not be asked: {cause}")
    if summary.out_of_steps:
        say(f"{summary.out_of_steps:,} episode(s) ran out of steps. --max-steps allows more.")
    if summary.cut:
        say(
            f"{summary.cut:,} turn(s) were cut short, and not carried out. "
            "--max-tokens allows more."
        )
    if summary.resumed:
        say(f"Resumed {summary.resumed:,} episode(s) where they had stopped.")
    say(
        f"{summary.successes:,} of {summary.episodes:,} episodes succeeded, with "
        f"{summary.calls:,} tool calls and a mean reward of {summary.reward:.2f}.\n"
        f"Wrote {summary.out}"
    )


@app.command()
def turns(
    file: Annotated[Path, typer.Argument(metavar="F.jsonl", help="A team's trajectories.")],
    out: Annotated[Path, typer.Option(metavar="F.jsonl", help="The file to write.")],
    role: Annotated[str | None, typer.Option(help="planner, executor or reviewer.")] = None,
    member: Annotated[str | None, typer.Option(help="Only this member's turns.")] = None,
    context: Annotated[
        int | None, typer.Option(min=64, help="Tokens that a row shows before its turn.")
    ] = None,
    schemas: Annotated[bool, typer.Option("--schemas", help="Show whole tool schemas.")] = False,
    as_json: Json = False,
) -> None:
    """Write the turns that served a team's successes, as rows to train a role on."""
    from fedrobust.api.team_rows import write_team_rows

    count = write_team_rows(file, out, role=role, member=member, context=context, schemas=schemas)
    if as_json:
        print_json({"out": str(out), "rows": count})
    else:
        say(f"Wrote {count:,} rows to {out}")


@app.command()
def verify(
    name: EnvironmentName,
    file: Annotated[Path, typer.Argument(metavar="F.jsonl", help="Trajectories.")],
    as_json: Json = False,
) -> None:
    """Make each trajectory's calls again. Exit 3 if a result or a reward is forged."""
    from fedrobust.agents.environments import named
    from fedrobust.agents.replay import find_forgery
    from fedrobust.agents.trajectories import read_trajectories

    environment = named.environment(name)
    causes = [find_forgery(trajectory, environment) for trajectory in read_trajectories(file)]
    forged = [{"row": row, "cause": cause} for row, cause in enumerate(causes, 1) if cause]
    if as_json:
        print_json({"trajectories": len(causes), "forged": forged})
    else:
        for forgery in forged[:_MAX_FORGERIES_SHOWN]:
            say(f"Row {forgery['row']}: {forgery['cause']}.")
        say(f"{len(causes) - len(forged):,} of {len(causes):,} trajectories are true.")
    if forged:
        raise typer.Exit(3)
