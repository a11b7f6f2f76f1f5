"""Learning from rewards alone, noticing a worse round, and teams with different skills."""

import json

import pytest

import fedrobust
from fedrobust import InputError
from fedrobust.agents.environments.named import ENVIRONMENTS
from fedrobust.agents.episode import Episode
from fedrobust.agents.replies import Reply
from fedrobust.agents.rollouts import run_episodes
from fedrobust.agents.settings import Agent
from fedrobust.agents.teams.faults import Faulty
from fedrobust.agents.teams.skills import Skills
from fedrobust.agents.teams.team import Team
from fedrobust.ledger.setbacks import describe_setback
from fedrobust.ledger.summary_warnings import warnings
from fedrobust.settings import read_toml
from fedrobust.simulation.rehearsal.cluster import LocalCluster
from fedrobust.simulation.scenario.settings import load_scenario
from tests.agents.doors import DOOR
from tests.environments.test_outside import Replying, write_sums


def test_an_agent_compares_attempts_unless_an_expert_shows_it_tools(tmp_path):
    sums = fedrobust.environment(f"prompts(source='{write_sums(tmp_path / 'a.jsonl')}')")
    assert Agent().suited_to([DOOR]) == Agent()
    suited = Agent(temperature=0.5).suited_to([sums])
    assert (suited.group, suited.episodes, suited.temperature) == (4, 64, 0.5)


def test_a_rehearsal_learns_from_rewards_as_a_simulation_does(tiny, tmp_path):
    environments = [f"prompts(source='{write_sums(tmp_path / 'a.jsonl')}')"]
    keys = {"model.name": tiny, "members.count": 2, "agent.environments": environments}
    LocalCluster(load_scenario(keys), tmp_path / "trial")
    agent = read_toml(tmp_path / "trial/member-1/member.toml")["agent"]
    assert (agent["group"], agent["episodes"]) == (4, 64)


@pytest.mark.slow
def test_an_agent_learns_from_rewards_with_no_example(tiny, tmp_path):
    def check(answer, prompt):
        return "e" in answer

    source = write_sums(tmp_path / "a.jsonl", answers=False)
    environment = ENVIRONMENTS.builtins["prompts"](source=source, check=check)
    keys = {
        "model.name": tiny,
        "members.count": 1,
        "rounds": 8,
        "agent.max_tokens": 1,
        "lora.rank": 32,
    }
    result = fedrobust.simulate(keys | {"evaluation.every": 0}, environments=[environment])
    first, last = (
        (result.folder / f"trajectories/1/version-{version}.jsonl").read_text().splitlines()
        for version in (0, 7)
    )
    before, after = (sum(json.loads(line)["reward"] for line in lines) for lines in (first, last))
    assert after > before + 16


@pytest.mark.parametrize(("reward", "is_told"), [(0, True), (1, False)])
def test_a_user_is_told_if_every_attempt_fails_alike(tiny, tmp_path, caplog, reward, is_told):
    source = write_sums(tmp_path / "a.jsonl", answers=False)
    environment = ENVIRONMENTS.builtins["prompts"](source=source, check=lambda answer: reward)
    keys = {"model.name": tiny, "members.count": 1, "rounds": 1, "agent.max_tokens": 1}
    fedrobust.simulate(keys | {"defence.distil": False}, environments=[environment])
    assert ("In round 1, no attempt earned more" in caplog.text) == is_told


def test_a_stored_key_that_changes_nothing_is_accepted_and_a_deleted_method_is_not():
    assert load_scenario({"agent.group": 1}).agent == Agent(advantages=False, curriculum=False)
    with pytest.raises(InputError, match="curriculum"):
        load_scenario({"agent.curriculum": True})


def test_a_fall_that_chance_cannot_explain_is_a_setback():
    success = {0: 0.0, 1: 0.95, 2: 0.95, 3: 0.85, 4: 0.5, 5: 0.95}
    found = {version: describe_setback(success, version, task_count=40) for version in success}
    assert [version for version in found if found[version]] == [4]
    assert "--to 2" in found[4]
    assert describe_setback(success, 4, task_count=4) is None


def test_a_summary_warns_of_a_setback_even_if_the_agent_recovers():
    agent = {"environments": ["research"], "test_episodes": 40}
    curve = [{"round": n, "accuracy": share} for n, share in enumerate([0, 0.95, 0.5, 0.95])]
    summary = {"scenario": {"agent": agent}, "curve": curve, "f": 1, "finished": False}
    (warning,) = warnings(summary | {"reviews": [], "members": [], "organisations": {}})
    assert "version 2 solves 50%" in warning


@pytest.mark.parametrize("fault", [None, "silent", "wrong", "injecting"])
def test_each_kind_of_subtask_goes_to_the_member_that_can_do_it(tmp_path, fault):
    kinds = ["red", "green", "blue"]
    rows = [
        {"prompt": f"{kind} {n}", "response": f"{kind}{n}", "kind": kind}
        for kind in kinds
        for n in range(20)
    ]
    (tmp_path / "a.json").write_text(json.dumps(rows))
    source = tmp_path / "a.json"
    environment = fedrobust.environment(
        f"prompts(source='{source}', length=6, check='exact_match')"
    )

    def knowing(kind):
        return Replying(lambda text: Reply(text.replace(" ", "") if kind in text else "pass"))

    members = {kind: knowing(kind) for kind in kinds}
    if fault:
        members = {"faulty": Faulty(knowing("red"), fault), **members}
    skills = Skills(members, lambda: [Episode(environment, task) for task in range(8)])

    def solved(policy):
        episodes = [Episode(environment, task, held_out=True) for task in range(5)]
        return sum(trajectory.success for trajectory in run_episodes(policy, episodes))

    assert solved(Team(members, skills=skills)) == 5
    assert solved(Team(members)) == solved(members["red"]) == 0
