"""The coordinator's side and a node's, with the bytes carried by hand."""

import json
import math
import random
import re
import shutil
import socket
import time
from contextlib import closing

import pytest
import torch

import fedrobust
from fedrobust import InputError
from fedrobust.adapters.payload import decode
from fedrobust.deployment import opening, privacy, tickets
from fedrobust.deployment.locker import Locker
from fedrobust.deployment.own_rows import OwnRows
from fedrobust.deployment.policy import DeclinedError
from fedrobust.deployment.tickets import Figures
from fedrobust.deployment.worker import Worker
from fedrobust.errors import RefusedError
from fedrobust.membership import amendments, certificates, keyring
from fedrobust.membership.keys import Signer
from fedrobust.training.learner import Learner
from simulations import kills
from tests.deployment.staging import Puppet, quiet, run_of, staged


@pytest.fixture
def stage(tiny, tmp_path):
    return staged(tiny, tmp_path)


def answer(run, stage, names, figures=None):
    for name in names:
        reply = Puppet(stage, name).reply(run.task_for(name), figures)
        assert run.receive(name, run.phase, reply) is None


@pytest.fixture
def work(stage, tmp_path):
    """One task, done by a node that starts afresh on the same folder."""

    def do(run, **keys):
        node = Puppet(stage, "member-1", **keys)
        ticket, line, model = tickets.open_task(
            run.task_for("member-1"), run.history.start.coordinator
        )
        with closing(Locker(tmp_path / "node")) as locker:
            locker.witness(ticket, line)
            rows = OwnRows(node.settings.data, quiet)
            return Worker(node.settings, node.key, rows, locker, quiet).answer(ticket, model)

    return do


def test_a_round_waits_for_its_deadline_and_then_for_its_quorum(stage):
    run, now = run_of(stage), time.monotonic()
    answer(run, stage, stage.members[:2])
    run.advance(now + 1e6, stage.members)
    answer(run, stage, stage.members[2:3])
    run.advance(now, stage.members)
    assert run.history.rounds == []
    late = Puppet(stage, "member-4").reply(run.task_for("member-4"))
    run.advance(now + 1e6, stage.members)
    assert run.history.rounds[0].silent == ["member-4"]
    assert run.receive("member-4", "train", late).startswith("late")
    assert run.awaits("member-4")


def test_a_coordinator_chooses_what_its_file_leaves_out_and_keeps_it(stage, monkeypatch):
    path = stage.folder / "coordinator/federation.toml"
    path.write_text(
        re.sub(r"(?m)^(rounds|steps|learning_rate|top_layers) = .*", "", path.read_text())
    )
    start = run_of(stage).history.start
    assert (start.rounds, start.scenario["lora"]["top_layers"]) == (16, 0)
    assert start.peft_config["revision"] == start.identity["model.revision"]
    monkeypatch.setattr(opening, "plan", lambda *_: {"rounds": 3})
    assert Puppet(stage, "member-1").task(run_of(stage).task_for("member-1")).run == start.run


def test_a_node_that_has_trained_on_all_its_rows_holds_none_out_later(stage, work, tmp_path):
    work(run_of(stage))
    state = tmp_path / "node/node.json"
    assert json.loads(state.read_text())["validates"]
    state.write_text(re.sub(r'"validates": true,', "", state.read_text()))
    (tmp_path / "node/last.bin").unlink()
    work(run_of(stage))
    assert json.loads(state.read_text())["validates"] is False


def test_a_restart_neither_loses_an_update_nor_counts_it_twice(stage, tmp_path):
    mode = {"schedule.mode": "async"}
    answer(run_of(stage, **mode), stage, stage.members[:2])
    answer(run := run_of(stage, **mode), stage, stage.members[2:3])
    shutil.copytree(stage.run / "buffer", tmp_path / "buffer")
    run.advance(time.monotonic(), stage.members)
    assert list(run.history.rounds[0].updates) == stage.members[:3]
    shutil.copytree(tmp_path / "buffer", stage.run / "buffer", dirs_exist_ok=True)
    assert run_of(stage, **mode).coordinator.answers == 0


@pytest.mark.parametrize(
    ("keys", "merges"), [({"schedule.quorum": 4}, 1), ({"defence.rule": "krum", "defence.f": 0}, 0)]
)
def test_a_roster_that_shrinks_wastes_no_round_and_resumes(stage, keys, merges):
    run, roster = run_of(stage, **keys), stage.folder / "roster.json"
    for name in stage.members[2:]:
        amendments.revoke(roster, name)
    for name in stage.members:
        run.enrol(amendments.sign(roster, stage.folder / name / "keys"))
    answer(run := run_of(stage, **keys), stage, stage.members[:2])
    run.advance(time.monotonic(), ())
    assert [record.kept for record in run.history.rounds] == [None] * merges


def test_an_update_after_the_last_merge_is_not_acknowledged(stage):
    run = run_of(stage, rounds=1)
    late = Puppet(stage, "member-4").reply(run.task_for("member-4"))
    answer(run, stage, stage.members[:3])
    run.advance(time.monotonic(), ())
    assert run.receive("member-4", "train", late).startswith("late")


def test_a_liar_cannot_set_the_figures(stage):
    run = run_of(stage)
    answer(run, stage, stage.members[:1], Figures(loss=None, accuracy=1))
    answer(run, stage, stage.members[1:], Figures(loss=2, accuracy=0.25))
    run.advance(time.monotonic(), ())
    assert run.history.summary()["initial"] == {"loss": 2, "accuracy": 0.25, "attack_success": None}


def test_a_task_from_anyone_else_is_refused(stage):
    run = run_of(stage)
    frame, key = run.task_for("member-1"), run.history.start.coordinator
    ticket, _, model = tickets.open_task(frame, key)
    for forged in (tickets.signed_line(ticket, Signer.new()) + model, frame + b"x", b"PK\x03\x04"):
        with pytest.raises(RefusedError):
            tickets.open_task(forged, key)


def test_a_node_notices_a_ledger_that_goes_back(stage, work, cli, tmp_path):
    run = run_of(stage)
    shutil.copy(stage.run / "ledger.sqlite", tmp_path)
    answer(run, stage, stage.members)
    run.advance(time.monotonic(), ())
    work(run)
    assert cli("verify", stage.run, "--heads", tmp_path / "node").code == 0
    shutil.copy(tmp_path / "ledger.sqlite", stage.run)
    assert cli("verify", stage.run, "--heads", tmp_path / "node").code == 3
    with pytest.raises(InputError, match="gone back"):
        work(run_of(stage))


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"policy.max_rank": 4}, r"asks for 8, and policy\.max_rank is 4"),
        ({"model.name": "distilbert/distilgpt2"}, r"Set model\.name"),
        ({"privacy.clip": 1.0, "privacy.max_epsilon": 1.0}, r"privacy\.max_epsilon"),
    ],
)
def test_a_node_declines_what_its_own_file_forbids(stage, work, keys, message):
    with pytest.raises(DeclinedError, match=message):
        work(run_of(stage), **keys)


def test_running_out_of_memory_names_the_fix(stage, work, monkeypatch):
    monkeypatch.setattr(Learner, "train", lambda *_: torch.empty(1 << 50))
    with pytest.raises(DeclinedError, match=r"Set model\.checkpointing"):
        work(run_of(stage))


def test_a_private_node_sends_no_figures_and_draws_its_noise_once(stage, work):
    run, keys = run_of(stage), {"privacy.clip": 0.1, "policy.max_updates": 1}
    reply = work(run, **keys)
    assert work(run, **keys) == reply
    assert tickets.open_reply(reply)[0].figures is None
    assert run.receive("member-1", "train", reply) is None
    sent, start = decode(run.coordinator.slots["member-1"][1]), run.coordinator.current.start
    change = torch.cat([(sent[key] - start[key]).flatten() for key in start])
    assert change.std().item() == pytest.approx(0.1, rel=0.1)


def test_clipping_and_the_accountant_agree_with_their_formulas():
    start, trained = {"w": torch.ones(2)}, {"w": torch.tensor([4.0, 5.0])}
    torch.testing.assert_close(
        privacy.noised(start, trained, 1, 1e-9)["w"], torch.tensor([1.6, 1.8])
    )
    rho = 10 * 2**2 / (2 * 8**2)  # ten releases, of sensitivity 2, at noise 8
    bound = rho + 2 * math.sqrt(rho * math.log(1e5))  # Bun and Steinke's, which is a little looser
    assert 0.8 * bound < privacy.epsilon({8.0: 10}, 1e-5) <= bound


@pytest.mark.parametrize("keys", [{"lora.freeze_a": True}, {"schedule.transport": "int8"}, None])
def test_a_real_node_is_admitted_under_each_kind_of_job(stage, work, quick, keys):
    if keys is None:
        first = fedrobust.simulate(quick | {"lora.rank": 3, "lora.modules": ["up_proj"]})
        keys = {"model.adapter": first.folder / "adapter"}
    run = run_of(stage, **keys)
    assert run.receive("member-1", "train", work(run)) is None


def test_what_stops_a_start_names_the_fix(stage, cli, tmp_path):
    host, own = stage.folder / "coordinator", stage.folder / "member-1"

    def serve(**keys):
        return cli("serve", host / "federation.toml", "--out", stage.run, keys=keys).err

    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "port is in use" in serve(**{"server.listen": f"127.0.0.1:{taken.getsockname()[1]}"})
    assert "is not their key" in serve(**{"server.key": str(own / "keys")})
    assert "needs data" in serve(**{"defence.rule": "fltrust"})
    certificates.issue(host / "tls", [], days=-0.5)
    assert "Renew it with `fedrobust certificate" in serve()
    keyring.initialise(tmp_path / "other", "member-1", 1)
    ran = cli("join", own / "member.toml", "--out", tmp_path, keys={"key": str(tmp_path / "other")})
    assert (ran.code, "Get the latest roster" in ran.err) == (2, True)
    assert cli("join", own / "member.toml", "--out", own / "state", "--check").code == 0


def test_real_processes_survive_being_killed(cli, tiny, tmp_path):
    keys = {"members.count": 2, "rounds": 24, "schedule.mode": "async"}
    stage = staged(tiny, tmp_path, **keys)
    figures = kills.torment(stage, ["member-1", kills.SUPERLINK, "coordinator"], random.Random(0))
    assert figures.pop("Kills") == 3
    assert figures.pop("Updates acknowledged") >= 44
    assert set(figures.values()) == {0}
    adapters = stage.folder.glob("*/*/adapter/adapter_model.safetensors")
    assert [path.read_bytes() for path in adapters] == [
        (stage.run / "adapter/adapter_model.safetensors").read_bytes()
    ] * 3
    node, own = stage.folder / "member-1", stage.folder / "member-1/state/personal"
    kept = (own / "adapter_model.safetensors").read_bytes()
    shutil.rmtree(own)  # as if it was killed while it chose; the coordinator is gone by now
    ran = cli("join", node / "member.toml", "--out", node / "state")
    assert re.search(r"Kept .* shared .*, alone .*, tuned", ran.err)
    assert (own / "adapter_model.safetensors").read_bytes() == kept
