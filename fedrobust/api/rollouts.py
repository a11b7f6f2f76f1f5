"""Rollouts from Python."""

import os
import tempfile
from collections import Counter
from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from fedrobust.agents.config import RolloutConfig, read_team
from fedrobust.agents.environments import named
from fedrobust.agents.environments.base import Environment
from fedrobust.agents.environments.tools import CUT
from fedrobust.agents.journal import Journal
from fedrobust.agents.rollouts import Rollouts
from fedrobust.agents.trajectories import Trajectory, write_trajectories
from fedrobust.data.samples import require_json_lines_name
from fedrobust.errors import InputError
from fedrobust.identity.signing import digest
from fedrobust.ledger.resuming import HASHED
from fedrobust.outputs import output_file
from fedrobust.progress import Progress, silent
from fedrobust.settings import validate

MOST_EPISODES = 10**7


@dataclass
class Rolled:
    """A finished job. ``fedrobust.read_samples(out)`` gives its trajectories."""

    out: Path
    episodes: int = 0
    successes: int = 0
    reward: float = 0.0
    """The mean."""
    calls: int = 0
    out_of_steps: int = 0
    resumed: int = 0
    """How many episodes went on from where an earlier job had stopped."""
    cut: int = 0
    """How many turns an endpoint cut at ``max_tokens``."""
    team: dict[str, Counter[str]] = field(default_factory=dict)
    """For each member, how often it was asked, by what came of that."""
    unreachable: dict[str, str] = field(default_factory=dict)
    """For each member that failed to answer, the last cause."""


def rollout(
    environment: named.EnvironmentLike,
    out: str | os.PathLike[str] | None = None,
    *,
    episodes: int = 10,
    first: int = 0,
    successes_only: bool = False,
    concurrency: int = 16,
    ray: bool = False,
    team: str | os.PathLike[str] | Mapping[str, Any] | None = None,
    progress: Progress = silent,
    **options: Any,
) -> Rolled:
    """Run a policy on tasks ``first`` and on, and write one trajectory a line.

    The same call resumes. ``team`` is a team's file, or a mapping like it. ``options`` are the
    other flags of ``fedrobust env rollout``.
    """
    options |= {} if team is None else {"team": read_team(team)}
    config, own = validate(RolloutConfig, options, "The rollout"), named.environment(environment)
    config.require_sense()
    if not (1 <= episodes <= MOST_EPISODES and 0 <= first < 1 << 53 and 1 <= concurrency <= 1024):
        raise InputError(
            f"Give episodes from 1 to {MOST_EPISODES:,}, concurrency from 1 to 1,024, and a first "
            "task of 0 or more."
        )
    path = Path(out) if out else Path(tempfile.mkdtemp(prefix="fedrobust-"), "trajectories.jsonl")
    require_json_lines_name(path)
    source = getattr(own, "source", None)
    output = output_file(
        path, inputs=[source and Path(source).expanduser()], sources=[source, environment]
    )
    own.load()
    result, tasks, finished = Rolled(path), range(first, first + episodes), False
    journal = Journal(Path(f"{path}.unfinished"), _identity(config, own))
    try:
        done = journal.done()
        left = [task for task in tasks if task not in done]
        if ray:
            from fedrobust.simulation.ray.rollouts import on_ray

            ended = on_ray(config, environment, left, concurrency)
        else:
            ended = _here(config, own, left, concurrency, journal, result)
        with closing(ended):
            for count, each in enumerate(ended, episodes - len(left) + 1):
                journal.finish(each)
                progress("Episodes", count, episodes)
        counted = _counted(journal.trajectories(tasks), result)
        write_trajectories(path, (each for each in counted if each.success or not successes_only))
        output.note_written()
        finished = True
    finally:
        journal.close(delete=finished)
    return replace(result, reward=result.reward / episodes)


def _identity(config: RolloutConfig, environment: Environment) -> dict[str, Any]:
    """What must be the same for a job to resume."""
    folders = (each.adapter for each in (config, *config.members.values()) if each.adapter)
    adapters = [path for own in folders for path in sorted(Path(own).glob("**/adapter_model.*"))]
    return config.model_dump(exclude=None if config.team else {"team", "fixed_roles"}) | {
        "environment": named.ENVIRONMENTS.describe(environment),
        "the source": HASHED + environment.material,
        "the adapter": HASHED + "".join(digest(each.read_bytes()) for each in adapters),
    }


def _here(
    config: RolloutConfig,
    environment: Environment,
    tasks: Sequence[int],
    concurrency: int,
    journal: Journal,
    result: Rolled,
) -> Generator[Trajectory, None, None]:
    episodes = (
        replace(each, resumed=journal.checkpoint(each.task), on_step=journal.step)
        for each in config.episodes(environment, tasks)
    )
    with closing(Rollouts(config.made_policy(), concurrency)) as rollouts:
        rollouts.set_queue(episodes)
        for episode, trajectory in rollouts:
            result.resumed += bool(episode.resumed)
            yield trajectory


def _counted(trajectories: Iterable[Trajectory], result: Rolled) -> Iterator[Trajectory]:
    for each in trajectories:
        result.episodes += 1
        result.successes += each.success
        result.reward += each.reward
        result.out_of_steps += each.ended != "finished"
        result.calls += len(each.calls)
        result.cut += 0 if each.team else sum(call["name"] == CUT for call in each.calls)
        for said in each.team or ():
            result.cut += CUT in said.tools
            result.team.setdefault(said.member, Counter())[said.outcome] += 1
            if said.outcome == "silent" and said.text:
                result.unreachable[said.member] = said.text
        yield each
