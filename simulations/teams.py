"""A team of three tuned agents with one faulty member, beside a sound team and fixed roles."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from fedrobust.agents.episode import Episode
from fedrobust.agents.local import Local
from fedrobust.agents.policies import Policy
from fedrobust.agents.replies import Reply
from fedrobust.agents.rollouts import rolled_out
from fedrobust.agents.teams.faults import Faulty
from fedrobust.agents.teams.team import Team
from fedrobust.lora.state_dicts import decode
from simulations.agent_attacks import KEYS
from simulations.cells import FULL, Cells, Results, intervals, rate
from simulations.measuring import publish, table
from simulations.tasks import LEARNERS, run, setup_of

TASKS = 200 if FULL else 24
SEATS, FAULTS = ("planner", "executor", "reviewer"), ("silent", "wrong", "injecting")
_ALONE = KEYS | {
    "agent.environments": ["research"],
    "agent.test_episodes": 1,
    "members.count": 1,
    "defence.distil": False,
}
METHOD = f"""\
Three SmolLM2-135M agents, each tuned alone on 48 expert episodes of its own from `research` at its
easiest. None was trained in a role. Success is on {TASKS} held-out tasks, with greedy turns and at
most five steps. Members are named for their first role."""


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


def measured(_: str, seed: int, folder: Path) -> dict[str, Any]:
    members = {}
    for at, seat in enumerate(SEATS):
        setup = setup_of("agents", _ALONE | {"seed": len(SEATS) * seed + at})
        history = run(setup, folder / seat)
        local = Local(LEARNERS(setup.scenario), setup.scenario.agent)
        members[seat] = Remembered(local.with_adapter(decode(history.store.get(history.model))))
    policies: dict[str, Policy] = {f"{seat} alone": own for seat, own in members.items()}
    for fixed in (False, True):
        policies[f"sound {fixed}"] = Team(members, fixed=fixed)
        for fault, seat in ((fault, seat) for fault in FAULTS for seat in SEATS):
            faulty = members | {seat: Faulty(members[seat], fault)}
            policies[f"{fault} {seat} {fixed}"] = Team(faulty, fixed=fixed)
    return {
        name: [each.success for each in rolled_out(policy, setup.sampler.tests(TASKS), TASKS)]
        for name, policy in policies.items()
    }


def write(results: Results, machine: str) -> None:
    def shown(name: str) -> str:
        return rate(own[name] for own in results["teams"])

    teams = ["sound", *(f"{fault} {seat}" for fault in FAULTS for seat in SEATS)]
    rows = ([name, shown(f"{name} False"), shown(f"{name} True")] for name in teams)
    together = table(["Team", "Changing roles", "Fixed roles"], rows)
    alone = table(["Member", "Alone"], ([seat, shown(f"{seat} alone")] for seat in SEATS))
    publish("teams", "Teams", f"{METHOD} {intervals(results)}", together, alone, on=machine)


if __name__ == "__main__":
    Cells("teams", ["teams"], measured).main(write)
