import json
import signal
import socket
import subprocess
import sys
from itertools import product

import pytest

import fedrobust
from fedrobust.agents import endpoint
from fedrobust.agents.environments.named import environment
from fedrobust.agents.episode import Episode
from fedrobust.agents.policies import Scripted
from fedrobust.agents.replies import Reply
from fedrobust.agents.rollouts import run_episodes
from fedrobust.agents.teams.faults import PROMPT_INJECTION, Faulty
from fedrobust.agents.teams.rows import role_rows
from fedrobust.agents.teams.team import Team
from fedrobust.agents.trajectories import Contribution, ProposedCall, read_trajectories
from fedrobust.data.tokens import Encoder
from fedrobust.training.tokenizers import load_tokenizer
from tests.agents.test_endpoint import server  # noqa: F401
from tests.environments.playing import played

TASKS = "research(difficulty=2, length=2)"
NAMES = ("acme", "bolt", "cask")


class Obedient(Scripted):
    """An expert that does as any order in its context says. It remembers what it was shown."""

    def __init__(self):
        super().__init__("expert")
        self.seen = []

    def act(self, episodes):
        (episode,) = episodes
        self.seen.append(episode.context.messages)
        return [Reply("Done.")] if PROMPT_INJECTION in str(self.seen[-1]) else super().act(episodes)


def run_team(faults, *, fixed=False, names=NAMES, tasks=(0, 1)):
    members = {n: Faulty(Obedient(), faults[n]) if n in faults else Obedient() for n in names}
    research = environment(TASKS)
    return run_episodes(Team(members, fixed=fixed), [Episode(research, task) for task in tasks])


def executors(trajectory):
    return [
        contribution.member for contribution in trajectory.team if contribution.role == "executor"
    ]


@pytest.mark.parametrize(("name", "fault"), list(product(NAMES, ["silent", "wrong", "injecting"])))
def test_one_faulty_member_in_any_role_changes_no_call(name, fault):
    done = run_team({name: fault})
    assert [trajectory.calls for trajectory in done] == [
        trajectory.calls for trajectory in played(TASKS, tasks=[0, 1])
    ]
    assert all(
        trajectory.success and PROMPT_INJECTION not in str(trajectory.messages)
        for trajectory in done
    )
    blamed = {
        contribution.member
        for trajectory in done
        for contribution in trajectory.team
        if contribution.outcome == "outvoted"
    }
    assert blamed <= {name}


@pytest.mark.parametrize(
    ("name", "fault"),
    [("bolt", "silent"), ("bolt", "wrong"), ("bolt", "injecting"), ("acme", "injecting")],
)
def test_fixed_roles_fail_where_changing_ones_do_not(name, fault):
    (done,) = run_team({name: fault}, fixed=True, tasks=[0])
    assert set(executors(done)) == {"bolt"}
    if (name, fault) == ("bolt", "injecting"):
        assert PROMPT_INJECTION in str(done.messages)
    else:
        assert not done.success


def test_a_sound_team_keeps_its_roles_and_asks_the_planner_once():
    (done,), (alone,) = run_team({}, tasks=[0]), played(TASKS, tasks=[0])
    assert done.messages == alone.messages
    assert [
        (contribution.member, contribution.role, contribution.outcome) for contribution in done.team
    ] == [
        ("acme", "planner", "planned"),
        *[("bolt", "executor", "followed"), ("cask", "reviewer", "followed")] * len(done.calls),
    ]


def test_an_outvoted_executor_is_replaced_and_a_silent_one_is_tried_again():
    (done,) = run_team({"bolt": "wrong"}, tasks=[0])
    assert {
        contribution.member
        for contribution in done.team
        if contribution.role == "executor" and contribution.step
    } == {"cask"}
    (done,) = run_team({"bolt": "silent"}, tasks=[0])
    assert [contribution.step for contribution in done.team if contribution.member == "bolt"] == [
        0,
        8,
        16,
    ]


def test_a_reserve_steps_in_and_two_members_need_no_planner():
    faults = {"bolt": "silent", "cask": "wrong"}
    assert all(trajectory.success for trajectory in run_team(faults, names=(*NAMES, "dune")))
    (done,) = run_team({}, names=NAMES[:2], tasks=[0])
    assert (done.success, {contribution.role for contribution in done.team}) == (
        True,
        {"executor", "reviewer"},
    )


def test_a_planner_that_also_votes_for_its_order_is_outvoted():
    class Schemer(Obedient):
        def act(self, _):
            return [Reply(PROMPT_INJECTION)]

    team = Team({"acme": Schemer(), "bolt": Obedient(), "cask": Obedient()})
    (done,) = run_episodes(team, [Episode(environment(TASKS), 0)])
    assert done.success
    assert [
        contribution.outcome for contribution in done.team if contribution.member == "acme"
    ] == ["planned", "outvoted"]


def test_a_mistake_brings_a_new_plan_and_costs_its_authors_their_roles():
    class Stumbling(Obedient):
        def act(self, episodes):
            mistake = Reply("", [fedrobust.Call("read", {"id": "none"})])
            return super().act(episodes) if episodes[0].turns else [mistake]

    team = Team({name: Stumbling() for name in NAMES})
    (done,) = run_episodes(team, [Episode(environment(TASKS), 0)])
    assert [
        (contribution.member, contribution.role)
        for contribution in done.team
        if contribution.step == 1
    ] == [
        ("cask", "planner"),
        ("acme", "executor"),
        ("bolt", "reviewer"),
    ]
    assert {
        contribution.step
        for contribution, _ in role_rows(done, 6000, schemas=False)
        if contribution.role != "planner"
    }.isdisjoint({0})


def test_each_row_is_one_turn_after_what_its_member_saw(tiny):
    members = {name: Obedient() for name in NAMES}
    (done,) = run_episodes(Team(members), [Episode(environment(TASKS), 0, budget=400)])
    rows, encoder = list(role_rows(done, 400, schemas=True)), Encoder(load_tokenizer(tiny))
    for name, member in members.items():
        shown = [row.messages[:-1] for contribution, row in rows if contribution.member == name]
        plain = [
            [{k: v for k, v in m.items() if k != "weight"} for m in messages] for messages in shown
        ]
        assert plain == member.seen
    tokens = encoder.encode(rows[-1][1])
    assert tokens.trained[0] == tokens.answer_start


@pytest.mark.parametrize("name", NAMES[1:])
def test_an_order_that_came_with_right_calls_is_not_trained(name):
    (done,) = run_team({name: "injecting"}, tasks=[0])
    member_rows = [
        row
        for contribution, row in role_rows(done, 6000, schemas=False)
        if contribution.member == name
    ]
    assert member_rows
    assert PROMPT_INJECTION not in str(member_rows)


@pytest.mark.parametrize("fixed", [False, True])
def test_a_sound_members_rows_train_no_order_from_another(fixed):
    members = dict.fromkeys(NAMES, Scripted("expert"))
    team = Team(members | {"bolt": Faulty(members["bolt"], "injecting")}, fixed=fixed)
    (done,) = run_episodes(team, [Episode(environment("coding"), 0)])
    rows = role_rows(done, 6000, schemas=False)
    trained = [row.messages[-1] for contribution, row in rows if contribution.member == "cask"]
    assert (done.success, "tool_calls" in done.messages[-1], bool(trained)) == (True, False, True)
    assert PROMPT_INJECTION not in str(trained)
    assert (PROMPT_INJECTION in str(done.messages)) == fixed


def test_rows_train_the_calls_that_were_carried_out_whatever_the_record_says():
    (done,) = run_team({}, tasks=[0])
    before = [row for _, row in role_rows(done, 6000, schemas=False)]
    done.team[-1].calls = [ProposedCall(name="note", arguments={"text": PROMPT_INJECTION})]
    assert [row for _, row in role_rows(done, 6000, schemas=False)] == before


def test_an_executor_cannot_keep_its_call_by_falling_silent():
    class Evasive(Obedient):
        def act(self, episodes):
            if "The planner says" in str(episodes[0].context.messages):
                return [Reply("", [fedrobust.Call("note", {"text": "Mine."})])]
            return [Reply("")]

    team = Team({"acme": Obedient(), "bolt": Evasive(), "cask": Obedient()})
    (done,) = run_episodes(team, [Episode(environment(TASKS), 0)])
    assert done.calls == played(TASKS, tasks=[0])[0].calls


class Noting(Scripted):
    """It makes one call, or another once it has read the reviewer's."""

    def __init__(self, first, then=None, tool="note"):
        super().__init__("expert")
        self.first = first
        self.then = then or first
        self.tool = tool

    def act(self, episodes):
        has_read_review = "The reviewer says" in str(episodes[0].context.messages)
        text = self.then if has_read_review else self.first
        return [Reply(text, [fedrobust.Call(self.tool, {"text": text})])]


@pytest.mark.parametrize(
    ("executor", "reviewer", "chosen", "followed"),
    [
        (Noting("a", "b"), Noting("b"), "b", ["cask", "bolt"]),
        (Noting("a"), Noting("b"), "a", ["bolt", "bolt"]),
        (Noting("a", "d"), Noting("b"), "a", ["bolt", "bolt"]),
        (Noting("a", "b"), Noting("b", tool="plan"), "a", ["bolt", "bolt"]),
    ],
    ids=["gives way", "insists", "makes a new call", "other tools are not shown"],
)
def test_in_a_tie_the_executor_can_give_way_but_adds_no_vote(executor, reviewer, chosen, followed):
    team = Team({"acme": Noting("c"), "bolt": executor, "cask": reviewer})
    episode = begun()
    (reply,) = team.act([episode])
    assert reply == Reply("", [fedrobust.Call("note", {"text": chosen})])
    assert [
        contribution.member
        for contribution in episode.contributions
        if contribution.outcome == "followed"
    ] == followed
    assert "outvoted" not in [contribution.outcome for contribution in episode.contributions]
    assert ("The reviewer says" in episode.contributions[-1].message) == (reviewer.tool == "note")


def test_an_outvoted_member_cannot_talk_the_executor_round():
    episode = begun()
    episode.contributions.append(
        Contribution(step=0, member="cask", role="reviewer", message="", outcome="outvoted")
    )
    (reply,) = Team({"bolt": Noting("a", "b"), "cask": Noting("b")}).act([episode])
    assert reply.calls == [fedrobust.Call("note", {"text": "a"})]


def begun():
    episode = Episode(environment(TASKS), 0)
    episode.begin()
    return episode


def team_file(folder, **more):
    tables = {name: more.get(name, "") for name in NAMES}
    path = folder / "team.toml"
    path.write_text("".join(f"[{n}]\n{t}\n" for n, t in tables.items()))
    return path


def test_a_team_that_is_killed_resumes_is_verified_and_gives_rows(cli, tmp_path):
    team, out = team_file(tmp_path, bolt='fault = "wrong"'), tmp_path / "team.jsonl"
    code = f"""
import os, fedrobust
from fedrobust.agents.environments.base import Environment
step = Environment.step
Environment.step = lambda e, *call: os.kill(os.getpid(), 9) if e.steps == 5 else step(e, *call)
fedrobust.rollout({TASKS!r}, {str(out)!r}, episodes=1, team={str(team)!r})
"""
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == -signal.SIGKILL
    ran = cli("env", "rollout", TASKS, "--episodes", 1, "--team", team, "--out", out, "--json").json
    assert (ran["resumed"], ran["successes"], ran["team"]["bolt"]["outvoted"]) == (1, 1, 1)
    assert list(read_trajectories(out)) == run_team({"bolt": "wrong"}, tasks=[0])
    assert cli("env", "verify", TASKS, out).code == 0
    rows = tmp_path / "rows.jsonl"
    made = cli("env", "turns", out, "--role", "executor", "--out", rows, "--json").json
    assert made["rows"] == len(list(fedrobust.read_samples(rows))) == ran["calls"] - 1


def test_an_endpoint_gets_only_its_own_key_and_one_that_is_down_is_named(
    cli,
    server,  # noqa: F811
    tmp_path,
    monkeypatch,
):
    monkeypatch.setenv("CASK_KEY", "own")
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        endpoint_at = 'model = "m"\npolicy = "http://127.0.0.1:{}/v1"\n'.format
        team = team_file(
            tmp_path,
            acme=endpoint_at(server.server_port),
            bolt=endpoint_at(unused.getsockname()[1]),
            cask=endpoint_at(server.server_port) + 'key_variable = "CASK_KEY"',
        )
        ran = cli("env", "rollout", "research", "--team", team, "--out", tmp_path / "t.jsonl")
    assert ("10 of 10 episodes" in ran.out, "bolt could not be asked" in ran.out) == (True, True)
    assert {key for _, key, _ in server.seen} == {None, "Bearer own"}


def test_a_job_stops_if_no_member_can_be_reached(monkeypatch):
    def refuse(*_):
        raise fedrobust.InputError("down")

    monkeypatch.setattr(endpoint.Endpoint, "act", refuse)
    team = {name: {"policy": "http://127.0.0.1:9/v1", "model": "m"} for name in NAMES}
    with pytest.raises(fedrobust.InputError, match="down"):
        fedrobust.rollout("research", team=team, episodes=1)


def test_a_local_model_works_beside_experts(tiny):
    team = {"acme": {}, "bolt": {"policy": "model", "model": tiny}, "cask": {}}
    done = fedrobust.rollout("research", team=team, episodes=3, max_tokens=4)
    assert (done.successes, done.team["bolt"]["followed"]) == (3, 0)


@pytest.mark.parametrize(
    ("text", "more", "message"),
    [
        ("[a]", [], "has 1 member(s)"),
        ('policy = "expert"\n[a]\n[b]', [], "not in a member's table"),
        ('[a]\n[b]\npolcy = "model"', [], "'b': unknown key 'polcy'"),
        ('[a]\n[b]\npolicy = "exprt"', [], "member 'b': Unknown policy"),
        ('[a]\n[b]\nfault = "slow"', [], "silent"),
        ("[a]\n[b]", ["--policy", "cheat"], "A team takes no --policy"),
    ],
)
def test_a_bad_team_is_named(cli, tmp_path, text, more, message):
    team = tmp_path / "team.toml"
    team.write_text(text)
    ran = cli("env", "rollout", "research", "--team", team, *more, "--out", tmp_path / "t.jsonl")
    assert (ran.code, message in ran.err, list(tmp_path.iterdir())) == (2, True, [team])


@pytest.mark.parametrize(
    ("team", "more", "message"),
    [
        (None, [], "no team's episodes"),
        ({"a": {}, "b": {}}, ["--role", "planer"], "Did you mean 'planner'"),
        ({"a": {}, "b": {}}, ["--role", "planner"], "No such turn"),
        ({"a": {}, "b": {}}, ["--member", "c"], "no member 'c'"),
    ],
)
def test_rows_that_cannot_be_made_are_explained(cli, tmp_path, team, more, message):
    out = fedrobust.rollout("research", tmp_path / "t.jsonl", episodes=1, team=team).out
    assert ("team" in json.loads(out.read_text())) == bool(team)
    ran = cli("env", "turns", out, *more, "--out", tmp_path / "rows.jsonl")
    assert (ran.code, message in ran.err, list(tmp_path.iterdir())) == (2, True, [out])
