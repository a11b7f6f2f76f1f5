"""A team of three tuned agents with one faulty member, beside a sound team and fixed roles."""

import json
from collections.abc import Iterator, Mapping, Sequence
from itertools import product
from pathlib import Path
from statistics import fmean
from typing import Any

from benchmarks.agents.federation import KEYS
from benchmarks.common.cells import FULL, Cells, Results, interval, intervals, rate, tasks_of
from benchmarks.common.measuring import publish, table
from benchmarks.common.tasks import LEARNERS, setup_of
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

TASKS, EXPERTS = 200 if FULL else 68, 48
SEEDS = (1, 2, 3)
"""The rule for ties was chosen on seed 0."""
SEATS, FAULTS = ("planner", "executor", "reviewer"), ("silent", "wrong", "injecting")
FAULTY = {f"{fault} {seat}": {seat: fault} for fault, seat in product(FAULTS, SEATS)}
TEAMS = {"sound": {}, **FAULTY}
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


class Remembered(Policy):
    """Greedy turns follow from the context, so each is generated once for all the teams."""

    batched = True

    def __init__(self, policy: Policy) -> None:
        self.author, self._policy, self._known = policy.author, policy, dict[str, Reply]()

    def act(self, episodes: Sequence[Episode]) -> list[Reply]:
        keys = [json.dumps(each.context.messages) for each in episodes]
        new = {
            key: each for key, each in zip(keys, episodes, strict=True) if key not in self._known
        }
        if new:
            self._known.update(zip(new, self._policy.act([*new.values()]), strict=True))
        return [self._known[key] for key in keys]


def team_of(members: Mapping[str, Policy], faults: Mapping[str, Any], *, fixed: bool) -> Team:
    faulty = {seat: Faulty(members[seat], fault) for seat, fault in faults.items()}
    return Team({**members, **faulty}, fixed=fixed)


def role_turns(sampler: TaskSampler) -> Iterator[Sample]:
    """What `env turns` gives of sound members, where they were told something."""
    experts = dict.fromkeys(SEATS, Scripted("expert"))
    for number, faults in enumerate([*TEAMS.values()] * 4, EXPERTS):
        (done,) = run_episodes(team_of(experts, faults, fixed=True), [sampler.episode(number)])
        turns = role_rows(done, LOCAL_CONTEXT, schemas=False) if done.success else ()
        yield from (row for said, row in turns if said.message and said.member not in faults)


def tuned(seed: int) -> Policy:
    setup = setup_of("agents", _ALONE | {"seed": seed})
    scenario, sampler = setup.scenario, setup.sampler.for_member(setup.sampler.environments, seed)
    turns, learner = [*role_turns(sampler)], LEARNERS(scenario)
    drawn = seeds.generator(seed, "turns").choice(len(turns), EXPERTS, replace=False)
    rows = [*sampler.seed_rows(), *(turns[at] for at in drawn)]
    training = LocalTraining(learner, rows, scenario.train, scenario.rounds, seed, {})
    adapter = train_alone(training, learner.initial(seed), silent, "Tuning")
    return Remembered(LocalPolicy(learner, scenario.agent).with_adapter(adapter))


def measured(_: str, seed: int, __: Path) -> dict[str, Any]:
    members = {seat: tuned(len(SEATS) * seed + at) for at, seat in enumerate(SEATS)}
    policies: dict[str, Policy] = {f"{seat} alone": own for seat, own in members.items()}
    for (name, faults), fixed in product(TEAMS.items(), (False, True)):
        policies[f"{name} {fixed}"] = team_of(members, faults, fixed=fixed)
    sampler = setup_of("agents", _ALONE).sampler

    def solved(policy: Policy) -> list[bool]:
        tests = (sampler.episode(task, held_out=True) for task in tasks_of(seed, TASKS))
        return [each.success for each in run_episodes(policy, tests, TASKS)]

    return {name: solved(policy) for name, policy in policies.items()}


def write(results: Results, machine: str) -> None:
    def shown(key: str) -> str:
        return rate(own[key] for own in results["teams"])

    def mean(fixed: bool) -> str:
        """The faults share their tasks, so there is an interval only over seeds."""
        keys = [f"{name} {fixed}" for name in FAULTY]
        return interval(fmean(fmean(own[key]) for key in keys) for own in results["teams"])

    rows = [[name, shown(f"{name} False"), shown(f"{name} True")] for name in TEAMS]
    rows += [["**Mean with a faulty member**", mean(fixed=False), mean(fixed=True)]]
    together = table(["Team", "Changing roles", "Fixed roles"], rows)
    alone = table(["Member", "Alone"], ([seat, shown(f"{seat} alone")] for seat in SEATS))
    publish("teams", "Teams", f"{METHOD} {intervals(results)}", together, alone, on=machine)


if __name__ == "__main__":
    Cells("teams", ["teams"], measured, SEEDS).main(write)
