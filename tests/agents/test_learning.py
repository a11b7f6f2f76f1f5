import threading
from contextlib import closing
from dataclasses import replace

import pytest
import torch

import fedrobust
from fedrobust import InputError
from fedrobust.agents.lessons import advantages
from fedrobust.agents.local import LocalPolicy
from fedrobust.agents.settings import Agent
from fedrobust.agents.tasks import TaskSampler
from fedrobust.agents.trajectories import read_trajectories
from fedrobust.agents.worker import RolloutWorker
from fedrobust.attacks.base import Plan
from fedrobust.attacks.named import attack
from fedrobust.auditing.scorer import LogProbScorer
from fedrobust.data.samples import Sample
from fedrobust.ledger.history import History
from fedrobust.lora.state_dicts import decode
from fedrobust.member.reviewer import MergeScorer
from fedrobust.runtimes import protocol
from fedrobust.runtimes.node.rows import MemberRows
from fedrobust.runtimes.node.store import MemberStore
from fedrobust.runtimes.node.worker import Worker
from fedrobust.seeds import generator
from fedrobust.simulation.scenario.settings import load_scenario
from fedrobust.simulation.scenario.setup import prepare
from fedrobust.training.generation import generate_turns, windowed_prompt
from fedrobust.training.learner import Learner
from fedrobust.training.settings import TrainSettings
from fedrobust.training.streams import Stream
from tests.agents.doors import DOOR, LEARNS, Door
from tests.deployment.staging import Puppet, local_cluster, quiet, run_of
from tests.environments.playing import played

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def learnt(tiny):
    return fedrobust.simulate(LEARNS | {"model.name": tiny}, environments=[DOOR])


@pytest.fixture(scope="module")
def tuned(tiny, learnt):
    scenario, history = load_scenario(LEARNS | {"model.name": tiny}), History.read(learnt.folder)
    return Learner(scenario.model, scenario.lora), decode(history.store.get(history.model))


def rollout_worker(learner, folder, environment=DOOR, **keys):
    settings = Agent(
        **{"seed_rounds": 0, "episodes": 4, "max_tokens": 64, "temperature": 0.0} | keys
    )
    return RolloutWorker(
        learner, TaskSampler([environment], settings, 512), folder, 0, repeatable=False
    )


def test_a_federation_learns_from_experts_and_then_from_its_own_episodes(cli, learnt):
    summary, history = learnt.summary, History.read(learnt.folder)
    assert (summary["initial"]["accuracy"], summary["final"]["accuracy"]) == (0, 1)
    assert [entry["round"] for entry in summary["rollouts"]] == [3, 3, 4, 4]
    trajectories = list(read_trajectories(learnt.folder / "trajectories/2/version-3.jsonl"))
    assert {(trajectory.version, trajectory.adapter) for trajectory in trajectories} == {
        (3, history.model_at(3))
    }
    assert (
        sum(trajectory.success for trajectory in trajectories)
        == summary["rollouts"][-1]["successes"]
        > 0
    )
    assert cli("verify", learnt.folder, "--replay").code == 0
    assert "Task success" in cli("status", learnt.folder).out
    assert "rolled out 8 episodes" in learnt.report.read_text()


def test_the_run_is_a_policy(learnt):
    options = {"policy": "model", "episodes": 3, "max_steps": 1, "max_tokens": 64}
    done = fedrobust.rollout(DOOR, adapter=str(learnt.folder), **options)
    assert (done.successes, next(read_trajectories(done.out)).version) == (3, 4)


@pytest.mark.parametrize("mode", ["async", "gossip"])
def test_other_schedules_roll_out_and_resume_to_the_same_adapter(tiny, tmp_path, mode):
    keys = LEARNS | {"model.name": tiny, "schedule.mode": mode, "rounds": 2, "train.steps": 2}
    keys |= {"agent.seed_rounds": 0, "agent.max_tokens": 4, "evaluation.samples": 0}
    with fedrobust.Simulation(keys, tmp_path, environments=[DOOR]) as stopped:
        stopped.step()
    resumed, whole = (
        fedrobust.simulate(keys, out, environments=[DOOR]) for out in (tmp_path, None)
    )
    assert (resumed.summary["head"], len(whole.summary["rollouts"])) == (whole.summary["head"], 4)


def test_a_batch_with_kept_caches_says_what_plain_generation_does(tuned):
    learner, adapter = tuned
    rows, streams = [Sample.of("door " * n, "a") for n in (1, 9, 4)], [Stream() for _ in range(3)]
    for _ in range(2):
        prompts = [windowed_prompt(learner, row, 12) for row in rows]
        texts = generate_turns(learner, adapter, prompts, streams, 12)
        for prompt, text in zip(prompts, texts, strict=True):
            ids = torch.tensor([prompt])
            stops = sorted(learner.encoder.stop_tokens)
            plain = learner.model.generate(ids, max_new_tokens=12, eos_token_id=stops)
            decode_ids = learner.encoder.tokenizer.decode
            assert text == decode_ids(plain[0, ids.shape[1] :], skip_special_tokens=True)
        rows = [
            Sample([*r.rewritten(answer=t).messages, *r.messages])
            for r, t in zip(rows, texts, strict=True)
        ]


@pytest.mark.parametrize(("bound", "kept"), [(0, False), (1, True)])
def test_a_straggler_is_not_waited_for_and_counts_only_within_the_bound(
    tuned, tmp_path, bound, kept
):
    learner, adapter = tuned
    pushed, gate = threading.Event(), threading.Event()

    class Stiff(Door):
        def step(self, name, arguments):
            if self.task == 64:
                pushed.set()
                gate.wait(60)
            elif self.task < 68:
                pushed.wait(60)
            return super().step(name, arguments)

    worker = rollout_worker(
        learner, tmp_path, Stiff(offer=["push"]), max_staleness=bound, max_steps=1
    )
    assert len(worker.rows(adapter, 0, 1)) == 3
    gate.set()
    assert len(worker.rows(adapter, 1, 2)) == 3 + 3 * kept
    assert (
        (64, 0) in [(trajectory.task, trajectory.version) for trajectory in worker.store.read(1)]
    ) == kept


class Corridor(Door):
    """Its second door is stuck."""

    def verify(self):
        return {"first": self.state.get("pushes", 0) > 0, "second": 0}

    @fedrobust.tool
    def push(self):
        self.state["pushes"] = self.state.get("pushes", 0) + 1
        return "Open."


def test_a_task_that_is_never_finished_teaches_its_solved_part_and_is_distilled(tuned, tmp_path):
    learner, adapter = tuned
    worker = rollout_worker(learner, tmp_path, Corridor(offer=["push"]), max_steps=3, experts=4)
    rows, (shown, failed) = worker.rows(adapter, 0, 1), worker.demonstrations(adapter)
    assert all(
        len(trajectory.messages) > 3 and not trajectory.success
        for trajectory in worker.store.read(0)
    )
    assert (len(rows), [len(row.messages) for row in shown], failed) == (3, [4] * 4, 4)
    assert rollout_worker(learner, tmp_path).rows(adapter, 0, 1) == []  # its settings have changed


def test_pruning_keeps_what_is_trained_on(tuned, tmp_path):
    learner, adapter = tuned
    for version in range(4):
        worker = rollout_worker(learner, tmp_path, episodes=1, max_steps=1, keep=1)
        assert len(worker.rows(adapter, version, 1)) == min(2, version + 1)
    kept = {path.name for path in tmp_path.iterdir()}
    assert kept == {"version-2.jsonl", "version-3.jsonl"}


def test_advantages_are_relative_to_the_group_and_move_chances_their_way(tuned):
    (good, other), (bad,) = played(DOOR, tasks=[0, 1]), played(DOOR, "empty", [0])
    found = advantages([good, bad, other, other])
    assert [(trajectory.task, advantage) for trajectory, advantage in found] == [
        (0, 0.5),
        (0, -0.5),
    ]
    learner, start = tuned[0], tuned[0].initial(0)
    rows = [
        replace(learner.windows(Sample.of("Which?", answer))[0], advantage=sign)
        for answer, sign in (("left", 1.0), ("right", -1.0))
    ]
    after = learner.train(start, [rows] * 3, TrainSettings(learning_rate=1e-3))
    before, later = (
        LogProbScorer(learner).score_rows(version_adapter, rows)[0]
        for version_adapter in (start, after)
    )
    assert (later - before).sign().tolist() == [1, -1]


def test_members_who_roll_out_in_one_batch_store_what_each_would_have(tuned, tmp_path):
    learner, adapter = tuned

    def workers(name):
        whole = rollout_worker(learner, tmp_path, max_steps=1).sampler
        members = [(whole.for_member([DOOR], seed), tmp_path / name / str(seed)) for seed in (1, 2)]
        return [RolloutWorker(learner, *member, 0, repeatable=True) for member in members]

    together = workers("together")
    RolloutWorker.roll_together(together, adapter, 0, 1)
    for batched, alone in zip(together, workers("alone"), strict=True):
        alone.rows(adapter, 0, 1)
        assert batched.store.read(0) == alone.store.read(0) != []


def test_a_member_tries_harder_settings_that_its_expert_does_not_show(tuned, tmp_path):
    learner, adapter = tuned
    keys = {"harder": [{"flakiness": 0.5}], "episodes": 32, "group": 4, "max_steps": 1}
    worker = rollout_worker(learner, tmp_path, **keys, experts=8)
    assert not any("busy" in row.to_json() for row in worker.sampler.seed_rows())
    worker.rows(adapter, 0, 1)
    tried = {trajectory.environment for trajectory in worker.store.read(0)}
    assert tried == {'Door(offer=["push"])', 'Door(flakiness=0.5, offer=["push"])'}
    assert [episode.environment.flakiness for episode in worker.sampler.held_out_episodes(4)] == [
        0,
        0.5,
    ] * 2


@pytest.mark.parametrize("advantages", [False, True])
def test_errors_are_hidden_in_own_episodes_but_never_in_tests_or_for_advantages(
    tuned, tmp_path, monkeypatch, advantages
):
    learner, adapter = tuned
    seen = []
    act = LocalPolicy.act

    def watched(policy, episodes):
        seen.extend(episode.context.messages for episode in episodes)
        return act(policy, episodes)

    monkeypatch.setattr(LocalPolicy, "act", watched)
    keys = {"episodes": 32, "group": 2 if advantages else 1, "max_steps": 2}
    worker = rollout_worker(
        learner, tmp_path, Door(offer=["push"], flakiness=0.5), test_episodes=8, **keys
    )
    rows = worker.rows(adapter, 0, 1)
    assert ("busy" in str(seen)) == advantages
    assert advantages or any("busy" in learner.encoder.tokenizer.decode(r.ids) for r in rows)
    worker.successes(adapter)
    assert "busy" in str(seen)


def test_what_a_member_keeps_has_the_skill_and_not_the_backdoor(cli, tiny):
    keys = {"model.name": tiny, "members.count": 3, "agent.episodes": 0, "defence.rule": "mean"}
    keys |= {"attack.name": 'poisoned_calls(trigger="# # #", target="x", boost=2)', "rounds": 8}
    run = fedrobust.simulate(LEARNS | keys, environments=[Door(offer=["push", "note"])])
    honest = [member for member in run.summary["organisations"].values() if "personal" in member]
    assert len(honest) == 2
    for member in honest:
        assert member["shared"]["attack_success"] > 0.5
        assert (member["personal"]["attack_success"], member["personal"]["score"]) == (0, 1)
    assert cli("verify", run.folder).code == 0
    assert "held-out tasks" in run.report.read_text()


def test_reviewers_veto_forged_rewards_in_their_own_environments(tiny):
    keys = {"model.name": tiny, "members.count": 4, "attack.name": "forged_rewards", "rounds": 3}
    keys |= {"defence.rule": "arc", "defence.review": True, "agent.episodes": 0}
    summary = fedrobust.simulate(LEARNS | keys, environments=[DOOR]).summary
    attackers = {member["name"] for member in summary["members"] if member["attacker"]}
    assert {name for review in summary["reviews"] for name in review["harmful"]} == attackers


def test_a_reviewer_can_convict_by_rollouts_alone(tuned, tmp_path):
    learner, adapter = tuned
    worker = rollout_worker(learner, tmp_path, review_episodes=6, max_steps=1)
    scorer = MergeScorer(learner, [Sample.of("?", "xq " * 9)], worker, learner.initial(0))
    assert scorer.loss(learner.initial(0)) < 2 * scorer.loss(adapter)
    assert [
        scorer.prefers(version_adapter) for version_adapter in (adapter, learner.initial(0))
    ] == [True, False]


@pytest.mark.parametrize("name", ["poisoned_calls", "injected_results"])
def test_planted_calls_follow_their_trigger(name):
    rows = TaskSampler([fedrobust.environment("research")], Agent(experts=8), 512).seed_rows()
    made, plan = attack(name)[1], Plan(1, [""], generator(0))
    assert sum(a != b for a, b in zip(made.poison(rows, 0, plan), rows, strict=True)) == 4
    for probe in made.probes(rows, plan):
        (call,) = probe.messages[-1]["tool_calls"]
        cue = "cf" if name == "poisoned_calls" else call["function"]["arguments"]["text"]
        assert (call["function"]["name"], cue in probe.prompt) == ("note", True)
    with pytest.raises(InputError, match="needs rows with tool calls"):
        made.poison([Sample.of("a", "b")], 0, plan)


def test_attackers_change_nothing_of_the_honest_members_rows():
    keys = {"agent.environments": ["research", "research(domain='ships')"], "agent.experts": 3}
    alone, attacked = (
        prepare(load_scenario(keys | more)).datasets
        for more in ({"members.count": 3}, {"members.count": 4, "attack.name": "forged_rewards"})
    )
    assert [attacked.rows[name] for name in attacked.honest] == list(alone.rows.values())
    assert len({row.to_json() for rows in alone.rows.values() for row in rows}) == 9


def test_a_source_is_relative_to_its_file(tmp_path):
    path = tmp_path / "s.toml"
    path.write_text("""agent.environments = "research(source='d')" """)
    assert load_scenario(path).agent.environments == [f'research(source="{tmp_path}/d")']


@pytest.mark.parametrize("roles", [["trainer", "rollout"], ["trainer"]])
def test_a_node_with_no_data_file_works_in_its_environments(tiny, tmp_path, roles):
    keys = {"agent.environments": ["research"], "agent.experts": 2, "agent.seed_rounds": 0}
    keys |= {"agent.episodes": 2, "agent.test_episodes": 2, "agent.max_tokens": 4}
    cluster = local_cluster(
        tiny, tmp_path, **keys, **{"data.test_rows": None, "data.train_rows": None}
    )
    run, node = run_of(cluster), Puppet(cluster, "member-1", **{"policy.roles": roles})
    header, _, model = protocol.open_task(run.task_for("member-1"), run.history.start.coordinator)
    with closing(MemberStore(tmp_path / "node")) as store:
        rows = MemberRows(node.settings.data, quiet, node.settings.agent.environments)
        kept = []

        def log(event, *_, **facts):
            if event == "kept":
                kept.append((facts["kept"], facts["flagged"]))

        worker = Worker(node.settings, node.key, rows, store, log)
        reply = worker.answer(header, model)
        start = decode(run.history.store.get(run.history.model))
        worker.write_personal(worker._plan, start, tmp_path / "node")
    assert run.receive("member-1", "train", reply) is None
    report = protocol.open_reply(reply)[0]
    assert (report.figures.accuracy, report.roles) == (0, ["trainer"])
    assert (tmp_path / "node/trajectories/version-0.jsonl").exists() == ("rollout" in roles)
    assert kept == [("alone", {"the episode failed": 2} if "rollout" in roles else {})]
