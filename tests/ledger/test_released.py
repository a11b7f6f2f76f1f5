"""Runs that earlier releases stored must still open, verify and replay.

Commit 96e1df0 wrote ``released/96e1df0/``, with the tiny test model under the name
``example/tiny``. Commit 0fe22a7 wrote the rest of ``released/``. The keys were made for tests.
"""

import json
import shutil
import time
from pathlib import Path

import pytest

from fedrobust.federation.replay import replay_problems
from fedrobust.identity.keyring import read_node_key
from fedrobust.ledger.verification import problems
from fedrobust.lora.state_dicts import encode
from fedrobust.runtimes import protocol
from fedrobust.runtimes.job import load_job
from fedrobust.runtimes.server.process import open_run
from tests.deployment.staging import quiet
from tests.gossip.bench import Bench

KEYS = {
    "model.name": "distilbert/distilgpt2",
    "lora.rank": 1,
    "lora.top_layers": 1,
    "lora.modules": ["attn.c_proj"],
    "rounds": 2,
    "members.count": 4,
    "attack.name": "none",
    "data.train_rows": 16,
    "data.test_rows": 4,
    "evaluation.samples": 0,
}
"""The keys of 0fe22a7's simulations. The rule, the steps and the learning rate were left out."""


@pytest.fixture
def released(tmp_path):
    return shutil.copytree(Path(__file__).parent / "released", tmp_path / "released")


def test_a_finished_run_verifies_and_keeps_its_summary(cli, released):
    stored = json.loads((released / "finished/summary.json").read_text())
    assert cli("verify", released / "finished", "--replay").code == 0
    summary = cli("simulate", "--out", released / "finished", "--json", keys=KEYS).json
    assert {key: summary[key] for key in stored} == stored


def test_an_unfinished_run_resumes_with_the_defaults_that_it_had(cli, released):
    summary = cli("simulate", "--out", released / "unfinished", "--json", keys=KEYS).json
    assert (summary["rules"], summary["server_step"]) == (["caf"], 1)
    unbroken = json.loads((released / "finished/summary.json").read_text())
    assert summary["final"]["loss"] == pytest.approx(unbroken["final"]["loss"], rel=0.01)
    assert cli("verify", released / "unfinished", "--replay").code == 0


ATTACKED = {"members.count": 5, "attack.name": "ipm", "attack.count": 2}


@pytest.mark.parametrize(
    ("name", "keys"),
    [
        ("attacked", ATTACKED),
        ("async", {"schedule.mode": "async", "members.spread": 2.0}),
        ("gossip", ATTACKED | {"schedule.mode": "gossip"}),
    ],
)
def test_each_schedule_replays_and_resumes_from_half_way(cli, released, name, keys):
    assert cli("verify", released / name, "--replay").code == 0
    summary = cli("simulate", "--out", released / name, "--json", keys=KEYS | keys).json
    assert (summary["finished"], summary["rules"]) == (True, ["caf"])
    assert cli("verify", released / name, "--replay").code == 0


def test_a_deployment_resumes_with_its_roster_its_buffer_and_the_same_tasks(released):
    folder = released / "deployment"
    for key in folder.glob("*/*.key"):
        key.chmod(0o600)
    run = open_run(load_job(folder / "federation.toml", {}), folder / "run", quiet)
    coordinator = run.history.start.coordinator
    stored_header, _, _ = protocol.open_task((folder / "task.bin").read_bytes(), coordinator)
    assert protocol.open_task(run.task_for("b"), coordinator)[0] == stored_header
    for name in "cd":
        header, _, model = protocol.open_task(run.task_for(name), run.history.start.coordinator)
        task = header.task(model)
        update = task.sign(name, read_node_key(folder / name).signer, encode(task.start))
        assert run.receive(name, "train", protocol.encode_reply(protocol.Report(), update)) is None
    run.advance(time.monotonic(), ())
    assert [(r.rule, list(r.updates)) for r in run.history.rounds] == [("caf", [*"abcd"])] * 2
    assert [*problems(run.history, pruned=False), *replay_problems(run.history)] == []


@pytest.mark.parametrize("name", ["sync", "async", "gossip"])
def test_a_simulation_of_96e1df0_replays_and_keeps_its_summary(cli, released, name):
    folder = released / "96e1df0" / name
    assert cli("verify", folder, "--replay").code == 0
    stored = json.loads((folder / "summary.json").read_text())
    summary = cli("status", folder, "--json").json
    assert {key: summary[key] for key in stored} == stored
    assert cli("report", folder).code == 0


def test_a_coordinators_ledger_of_96e1df0_replays(cli, released):
    folder = released / "96e1df0/coordinator"
    assert cli("verify", folder, "--replay").code == 0
    summary = cli("status", folder, "--json").json
    assert (summary["merges"], len(summary["members"])) == (2, 4)


@pytest.mark.parametrize("folder", ["peers", "96e1df0/peers"])
def test_peers_resume_from_their_ledgers_and_agree(released, folder):
    bench = Bench(absent="a", rounds=3, folder=released / folder)
    assert [len(peer.history.rounds) for peer in bench.peers.values()] == [1] * 3
    assert bench.agreed()
    for history in (peer.history for peer in bench.peers.values()):
        assert [*problems(history, pruned=False), *replay_problems(history)] == []


def test_trajectories_verify_and_are_read_as_rows(cli, released):
    assert cli("env", "verify", "research", released / "trajectories.jsonl").code == 0
    assert cli("data", "check", released / "trajectories.jsonl").code == 0
