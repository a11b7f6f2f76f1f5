"""A team whose members know different APIs, on tasks that need them all."""

import json
from pathlib import Path
from statistics import fmean

import fedrobust
from benchmarks.agents.rewards import read_calls
from benchmarks.agents.teams import FAULTS, CachedPolicy
from benchmarks.common.cells import Cells, Result, Results, format_seeds, held_out_tasks
from benchmarks.common.measuring import publish, table
from benchmarks.common.tasks import LEARNERS
from fedrobust.agents.config import RolloutConfig
from fedrobust.agents.local import LocalPolicy
from fedrobust.agents.policies import Policy
from fedrobust.agents.rollouts import run_episodes
from fedrobust.agents.settings import Agent
from fedrobust.agents.teams.faults import Faulty
from fedrobust.agents.teams.skills import Skills
from fedrobust.agents.teams.team import Team
from fedrobust.data.samples import Sample
from fedrobust.progress import silent
from fedrobust.simulation.scenario.settings import load_scenario
from fedrobust.training.local import LocalTraining, train_alone

SEEDS = (1, 2, 3)
"""On seed 0, members had half these steps and layers, and a team of them solved only 0.10."""
MEMBERS = "abcd"
LENGTH = 4
TASKS = 200
KEYS = {"lora.top_layers": 0, "rounds": 6, "train.steps": 22, "train.learning_rate": 2e-3}
METHOD = f"""\
Four SmolLM2-135M agents are each tuned alone on one `calls-*` data set, which covers two of four
services. A task is {LENGTH} requests from the sets' test rows, and is solved only if every call is
exactly right. The team gives each request to the members that did best at its API in
[trials](../../docs/reference/teams.md#skills). Trials and the {TASKS} held-out tasks share no
request. The [faulty member](../../docs/reference/teams.md) is a fifth: a copy of the first, listed
before it. Each figure is a mean, with each seed's after it."""


def tune(member: str, seed: int) -> Policy:
    scenario = load_scenario(KEYS)
    learner = LEARNERS(scenario)
    rows = [Sample.of(row["prompt"], row["response"]) for row in read_calls(member, "train")]
    training = LocalTraining(learner, rows, scenario.train, scenario.rounds, seed, {})
    adapter = train_alone(training, learner.initial(seed), silent, "Tuning")
    return CachedPolicy(LocalPolicy(learner, Agent(max_tokens=48)).with_adapter(adapter))


def write_requests(path: Path) -> None:
    rows = [row for member in MEMBERS for row in read_calls(member, "test")]
    lines = [json.dumps(row | {"kind": row["response"].partition("(")[0]}) for row in rows]
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("\n".join(lines))


def measure(_cell: str, seed: int, folder: Path) -> Result:
    source = folder.with_name("requests.jsonl")
    write_requests(source)
    environment = fedrobust.environment(
        f"prompts(source='{source}', check='exact_match', length={LENGTH})"
    )
    members = {member: tune(member, seed) for member in MEMBERS}

    def solved(policy: Policy) -> float:
        episodes = RolloutConfig(held_out=True).episodes(environment, held_out_tasks(seed, TASKS))
        return fmean(played.success for played in run_episodes(policy, list(episodes), 64))

    def with_skills(team: dict[str, Policy]) -> Team:
        config = RolloutConfig()
        trials = held_out_tasks(seed, config.trials)
        return Team(team, skills=Skills(team, lambda: config.episodes(environment, trials)))

    result = {
        "The best member alone": max(map(solved, members.values())),
        "A team that votes, with `--trials 0`": solved(Team(members)),
        "**The team**": solved(with_skills(members)),
    }
    for fault in FAULTS:
        team = {"faulty": Faulty(members[MEMBERS[0]], fault), **members}
        result[f"The team, and a member that is {fault}"] = solved(with_skills(team))
    return result


def write_page(results: Results, machine: str) -> None:
    runs = results["team"]
    rows = [[name, format_seeds(runs, name)] for name in runs[0] if name not in ("machine", "seed")]
    title = "A team with different skills"
    publish("team-skills", title, METHOD, table(["", "Tasks solved"], rows), on=machine)


if __name__ == "__main__":
    Cells("team-skills", ["team"], measure, SEEDS).main(write_page)
