"""``fedrobust.rollout``: run a policy on an environment's tasks, and write the trajectories.

Progress is saved in a journal beside the output file, so the same call resumes a job that stopped.
"""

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
from fedrobust.agents.trajectories import Contribution, Trajectory, write_trajectories
from fedrobust.data.samples import require_json_lines_name
from fedrobust.errors import InputError
from fedrobust.identity.signing import digest
from fedrobust.ledger.resuming import HASH_PREFIX
from fedrobust.outputs import output_file
from fedrobust.progress import Progress, silent
from fedrobust.settings import validate

_MAX_EPISODES = 10**7
_MAX_CONCURRENCY = 1024
_TASK_NUMBER_LIMIT = 1 << 53


@dataclass
class RolloutSummary:
    """The totals of a finished job. ``fedrobust.read_samples(out)`` gives its trajectories."""

    out: Path
    episodes: int = 0
    successes: int = 0
    reward: float = 0.0
    """The mean reward of an episode."""
    calls: int = 0
    out_of_steps: int = 0
    """How many episodes were stopped at ``max_steps``."""
    resumed: int = 0
    """How many episodes went on from where an earlier job had stopped."""
    cut: int = 0
    """How many turns an endpoint cut at ``max_tokens``."""
    team: dict[str, Counter[str]] = field(default_factory=dict)
    """For each member of a team, how many of its answers had each outcome."""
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
) -> RolloutSummary:
    """Run a policy on consecutive tasks, and write one trajectory a line. The same call resumes.

    Args:
        environment: A name with any options, an ``Environment``, or its class.
        out: The JSON Lines file to write. By default, one in a new temporary folder.
        episodes: The number of tasks. Each gets one episode.
        first: The number of the first task.
        successes_only: Whether to leave failures out of the file. The summary still counts them.
        concurrency: How many episodes are under way at once.
        ray: Whether to spread the episodes over Ray.
        team: A team's TOML file, or a mapping like it.
        options: The other flags of ``fedrobust env rollout``, such as ``policy``.
    """
    if team is not None:
        options["team"] = read_team(team)
    config = validate(RolloutConfig, options, "The rollout")
    instance = named.environment(environment)
    config.check_options()
    _check_limits(episodes, first, concurrency)

    path = Path(out) if out else Path(tempfile.mkdtemp(prefix="fedrobust-"), "trajectories.jsonl")
    require_json_lines_name(path)
    source = getattr(instance, "source", None)
    source_path = Path(source).expanduser() if source else None
    output = output_file(path, inputs=[source_path], sources=[source, environment])
    instance.load()

    summary = RolloutSummary(path, team={name: Counter() for name in config.members})
    tasks = range(first, first + episodes)
    journal = Journal(Path(f"{path}.unfinished"), _job_identity(config, instance))
    is_written = False
    try:
        finished = journal.finished_tasks()
        remaining = [task for task in tasks if task not in finished]
        if ray:
            from fedrobust.simulation.ray.rollouts import roll_out_on_ray

            results = roll_out_on_ray(config, environment, remaining, concurrency)
        else:
            results = _run_locally(config, instance, remaining, concurrency, journal, summary)
        with closing(results):
            for count, trajectory in enumerate(results, start=episodes - len(remaining) + 1):
                journal.save_trajectory(trajectory)
                progress("Episodes", count, episodes)

        trajectories = _add_to_summary(journal.trajectories(tasks), summary)
        if successes_only:
            trajectories = (trajectory for trajectory in trajectories if trajectory.success)
        write_trajectories(path, trajectories)
        output.note_written()
        is_written = True
    finally:
        journal.close(delete=is_written)
    return replace(summary, reward=summary.reward / episodes)


def _check_limits(episodes: int, first: int, concurrency: int) -> None:
    if not (
        1 <= episodes <= _MAX_EPISODES
        and 0 <= first < _TASK_NUMBER_LIMIT
        and 1 <= concurrency <= _MAX_CONCURRENCY
    ):
        raise InputError(
            f"Give episodes from 1 to {_MAX_EPISODES:,}, concurrency from 1 to "
            f"{_MAX_CONCURRENCY:,}, and a first task of 0 or more."
        )


def _job_identity(config: RolloutConfig, environment: Environment) -> dict[str, Any]:
    """All that must be unchanged for a job to resume: its options, source files and adapters."""
    adapter_hashes = []
    for policy in (config, *config.members.values()):
        if policy.adapter:
            weights = sorted(Path(policy.adapter).glob("**/adapter_model.*"))
            adapter_hashes += [digest(path.read_bytes()) for path in weights]
    options = config.model_dump(exclude=None if config.team else {"team", "fixed_roles", "trials"})
    return options | {
        "environment": named.ENVIRONMENTS.describe(environment),
        "the source": HASH_PREFIX + environment.material,
        "the adapter": HASH_PREFIX + "".join(adapter_hashes),
    }


def _run_locally(
    config: RolloutConfig,
    environment: Environment,
    tasks: Sequence[int],
    concurrency: int,
    journal: Journal,
    summary: RolloutSummary,
) -> Generator[Trajectory, None, None]:
    """Run the tasks in this process. Every step is saved, so an episode can resume midway."""
    episodes = (
        replace(episode, resumed=journal.checkpoint(episode.task), on_step=journal.save_step)
        for episode in config.episodes(environment, tasks)
    )
    with closing(Rollouts(config.make_policy(environment), concurrency)) as rollouts:
        rollouts.set_queue(episodes)
        for episode, trajectory in rollouts:
            if episode.resumed:
                summary.resumed += 1
            yield trajectory


def _add_to_summary(
    trajectories: Iterable[Trajectory], summary: RolloutSummary
) -> Iterator[Trajectory]:
    """Pass the trajectories through, and add each to the totals. ``reward`` gets their sum."""
    for trajectory in trajectories:
        summary.episodes += 1
        summary.reward += trajectory.reward
        summary.calls += len(trajectory.calls)
        if trajectory.success:
            summary.successes += 1
        if trajectory.ended != "finished":
            summary.out_of_steps += 1
        if trajectory.team:
            _add_team_to_summary(trajectory.team, summary)
        else:
            summary.cut += sum(call["name"] == CUT for call in trajectory.calls)
        yield trajectory


def _add_team_to_summary(contributions: Iterable[Contribution], summary: RolloutSummary) -> None:
    for contribution in contributions:
        summary.team.setdefault(contribution.member, Counter())[contribution.outcome] += 1
        if CUT in contribution.tools:
            summary.cut += 1
        if contribution.outcome == "silent" and contribution.text:  # the text is then an error
            summary.unreachable[contribution.member] = contribution.text
