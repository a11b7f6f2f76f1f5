"""A team of three tuned agents with one faulty member, beside a sound team and fixed roles."""

import json
from collections.abc import Iterator, Mapping, Sequence
from itertools import product
from pathlib import Path
from statistics import fmean
from typing import Any

from benchmarks.agents.federation import KEYS
from benchmarks.common.cells import (
    ON_GPU,
    Cells,
    Result,
    Results,
    explain_intervals,
    format_interval,
    format_rate,
    held_out_tasks,
)
from benchmarks.common.measuring import publish, table
from benchmarks.common.tasks import LEARNERS, prepare_task
from fedrobust import seeds
from fedrobust.agents.config import LOCAL_CONTEXT
from fedrobust.agents.episode import Episode
from fedrobust.agents.local import LocalPolicy
from fedrobust.agents.policies import Policy, Scripted
from fedrobust.agents.replies import Reply
from fedrobust.agents.rollouts import run_episodes
from fedrobust.agents.tasks import TaskSampler
from fedrobust.agents.teams.faults import Faulty
from fedrobust.agents.teams.rows import role_rows
from fedrobust.agents.teams.team import Team
from fedrobust.data.samples import Sample
from fedrobust.progress import silent
from fedrobust.training.local import LocalTraining, train_alone

TASKS = 200 if ON_GPU else 68
EXPERTS = 48
SEEDS = (1, 2, 3)
"""The rule for ties was chosen on seed 0."""
SEATS = ("planner", "executor", "reviewer")
FAULTS = ("silent", "wrong", "injecting")
FAULTY = {f"{fault} {seat}": {seat: fault} for fault, seat in product(FAULTS, SEATS)}
TEAMS = {"sound": {}, **FAULTY}
"""Each team's faults, by the seat of the member that has them."""
_ALONE = KEYS | {
    "agent.environments": ["research"],
    "agent.experts": EXPERTS,
    "agent.test_episodes": 1,
    "members.count": 1,
    "train.steps": 11,
}
METHOD = f"""\
Three SmolLM2-135M agents, each tuned alone for 110 steps on `research` at its easiest. Its rows
are {EXPERTS} experts' episodes, and {EXPERTS} turns that follow a message in scripted teams
with fixed roles, sound and faulty. So it has learnt to plan, and to act after a plan or an
objection that may be wrong.

Each seed has new agents and {TASKS} held-out tasks of its own. Turns are greedy, and an episode
has at most five steps. Members are named for their first role."""


class CachedPolicy(Policy):
    """Greedy turns follow from the context, so each is generated once for all the teams."""

    batched = True

    def __init__(self, policy: Policy) -> None:
        self.author = policy.author
        self._policy = policy
        self._replies: dict[str, Reply] = {}

    def act(self, episodes: Sequence[Episode]) -> list[Reply]:
        contexts = [json.dumps(episode.context.messages) for episode in episodes]
        missing = {}
        for context, episode in zip(contexts, episodes, strict=True):
            if context not in self._replies:
                missing[context] = episode
        if missing:
            replies = self._policy.act(list(missing.values()))
            self._replies.update(zip(missing, replies, strict=True))
        return [self._replies[context] for context in contexts]


def make_team(members: Mapping[str, Policy], faults: Mapping[str, Any], *, fixed: bool) -> Team:
    faulty = {seat: Faulty(members[seat], fault) for seat, fault in faults.items()}
    return Team({**members, **faulty}, fixed=fixed)


def collect_role_turns(sampler: TaskSampler) -> Iterator[Sample]:
    """Run scripted teams, and yield the turns in which a sound member follows a message.

    These are rows as `env turns` makes them.
    """
    experts = dict.fromkeys(SEATS, Scripted("expert"))
    for task, faults in enumerate(list(TEAMS.values()) * 4, start=EXPERTS):
        team = make_team(experts, faults, fixed=True)
        (trajectory,) = run_episodes(team, [sampler.episode(task)])
        if not trajectory.success:
            continue
        for turn, row in role_rows(trajectory, LOCAL_CONTEXT, schemas=False):
            if turn.message and turn.member not in faults:
                yield row


def tune_agent(seed: int) -> Policy:
    """Tune one agent alone, on experts' episodes and on as many turns in teams."""
    setup = prepare_task("agents", _ALONE | {"seed": seed})
    scenario = setup.scenario
    sampler = setup.sampler.for_member(setup.sampler.environments, seed)
    turns = list(collect_role_turns(sampler))
    learner = LEARNERS(scenario)
    drawn = seeds.generator(seed, "turns").choice(len(turns), EXPERTS, replace=False)
    rows = [*sampler.seed_rows(), *(turns[index] for index in drawn)]
    training = LocalTraining(learner, rows, scenario.train, scenario.rounds, seed, {})
    adapter = train_alone(training, learner.initial(seed), silent, "Tuning")
    return CachedPolicy(LocalPolicy(learner, scenario.agent).with_adapter(adapter))


def measure(_cell: str, seed: int, _folder: Path) -> Result:
    """Return which tasks were solved by each member alone, and by each team.

    A team's key ends with ``True`` if its roles are fixed, and with ``False`` if they can change.
    """
    members = {seat: tune_agent(len(SEATS) * seed + index) for index, seat in enumerate(SEATS)}
    policies = {f"{seat} alone": member for seat, member in members.items()}
    for name, faults in TEAMS.items():
        for fixed in (False, True):
            policies[f"{name} {fixed}"] = make_team(members, faults, fixed=fixed)

    sampler = prepare_task("agents", _ALONE).sampler
    solved = {}
    for name, policy in policies.items():
        episodes = (sampler.episode(task, held_out=True) for task in held_out_tasks(seed, TASKS))
        solved[name] = [trajectory.success for trajectory in run_episodes(policy, episodes, TASKS)]
    return solved


def _format_solved(runs: list[Result], key: str) -> str:
    return format_rate(run[key] for run in runs)


def _format_mean_over_faults(runs: list[Result], *, fixed: bool) -> str:
    """The faults share their tasks, so there is an interval only over seeds."""
    means = []
    for run in runs:
        rates = [fmean(run[f"{name} {fixed}"]) for name in FAULTY]
        means.append(fmean(rates))
    return format_interval(means)


def write_page(results: Results, machine: str) -> None:
    runs = results["teams"]
    team_rows = [
        [name, _format_solved(runs, f"{name} False"), _format_solved(runs, f"{name} True")]
        for name in TEAMS
    ]
    means = [_format_mean_over_faults(runs, fixed=fixed) for fixed in (False, True)]
    team_rows.append(["**Mean with a faulty member**", *means])
    alone_rows = [[seat, _format_solved(runs, f"{seat} alone")] for seat in SEATS]
    publish(
        "teams",
        "Teams",
        f"{METHOD} {explain_intervals(results)}",
        table(["Team", "Changing roles", "Fixed roles"], team_rows),
        table(["Member", "Alone"], alone_rows),
        on=machine,
    )


if __name__ == "__main__":
    Cells("teams", ["teams"], measure, SEEDS).main(write_page)
