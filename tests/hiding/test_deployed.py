"""A coordinator and its second server, first moved by hand, and then as processes."""

import json
import subprocess
import sys
import time
from contextlib import ExitStack
from types import SimpleNamespace

import numpy as np
import pytest

from fedrobust import InputError
from fedrobust.aggregation.origin import Origin
from fedrobust.flower.superlink import free_port
from fedrobust.hiding import masks
from fedrobust.hiding.coordinates import Coordinates
from fedrobust.hiding.shares import INTEGER_LENGTH, Turn, mask_integers
from fedrobust.identity.documents import read_roster
from fedrobust.ledger.history import History
from fedrobust.lora.state_dicts import decode, encode
from fedrobust.runtimes import protocol
from fedrobust.runtimes.node.settings import load_second_server_file
from fedrobust.runtimes.second_server import SecondServerProcess
from tests.deployment.staging import Puppet, local_cluster, quiet, run_of


@pytest.fixture
def cluster(tiny, tmp_path):
    return local_cluster(tiny, tmp_path, **{"privacy.hide_updates": True, "attack.name": "none"})


def reply(cluster, run, name, spoil=lambda integers: integers, second_server=None):
    puppet = Puppet(cluster, name)
    task = puppet.task(run.task_for(name))
    size = Coordinates(Origin(task.start, 1, flat=False).vector).size
    turn = Turn(run=task.run, round=task.round, base=task.base, size=size)
    noise = np.random.default_rng(int(name[-1])).normal(size=size)
    integers = spoil((noise * INTEGER_LENGTH / size**0.5).astype(np.int32))
    second_server = second_server or run.roster.latest.second_server_key
    payload = mask_integers(integers, 0.1, turn, name, puppet.key.signer, second_server)
    return protocol.encode_reply(protocol.Report(), task.sign(name, puppet.key.signer, payload))


def run_errand(cluster, run, *, arrives=True):
    """A freshly started second server does what the coordinator has asked for."""
    folder = cluster.folder / "second-server"
    link = run.second_link

    def fetch(_key, route, content=None, *, limit):
        errand = link._open_errand()
        if content is None:
            return errand.model_dump_json().encode()
        if arrives:
            link._replies = {errand.id: (route.rpartition("=")[2], content)}
        return b""

    settings = load_second_server_file(folder / "second-server.toml", {})
    SecondServerProcess(settings, folder, quiet).run_errand(SimpleNamespace(fetch=fetch))


def finish_round(cluster, run):
    for _ in ("sketch", "sum"):
        run.advance(0, ())
        run_errand(cluster, run)
    run.advance(0, ())
    (record,) = run.history.rounds
    assert not record.kept
    return record


def wrapped(integers):
    integers[:2] = -(2**31)
    return integers


@pytest.mark.parametrize(
    "fault",
    [
        {"spoil": wrapped},
        {"spoil": lambda integers: integers * 1000},
        {"spoil": lambda integers: integers // 1000},
        {"second_server": masks.public_half(masks.new_key())},
    ],
    ids=["wraps around", "longer than it says", "shorter", "reaches one server"],
)
def test_a_bad_share_costs_only_its_sender(cluster, fault):
    run = run_of(cluster)
    for name in cluster.members:
        options = fault if name == "member-4" else {}
        assert run.receive(name, "train", reply(cluster, run, name, **options)) is None
    record = finish_round(cluster, run)
    assert [(refusal.member, refusal.faulty) for refusal in record.refusals] == [("member-4", True)]
    assert record.weights == pytest.approx(dict.fromkeys(cluster.members[:3], 1 / 3))


def test_only_the_share_that_was_signed_is_taken_and_no_clear_update_is_stored(cluster):
    run = run_of(cluster)
    altered = reply(cluster, run, "member-1")[:-4] + b"abcd"
    assert "not the one that was signed" in run.receive("member-1", "train", altered)
    in_the_clear = Puppet(cluster, "member-2").reply(run.task_for("member-2"))
    assert run.receive("member-2", "train", in_the_clear) == "it is not a hidden update"
    assert len(list(cluster.run.glob("*/*.safetensors"))) == 1
    assert not list(cluster.run.glob("buffer/*"))


@pytest.mark.parametrize("errands_before_the_kill", [1, 2])
def test_a_kill_loses_nothing_and_lets_nobody_in_late(cli, cluster, errands_before_the_kill):
    run = run_of(cluster)
    for name in cluster.members[:3]:
        run.receive(name, "train", reply(cluster, run, name))
    for errand in range(1, errands_before_the_kill + 1):
        run.advance(0, ())
        assert not run.awaits("member-4")
        run_errand(cluster, run, arrives=errand < errands_before_the_kill)

    run = run_of(cluster)
    run.receive("member-4", "train", reply(cluster, run, "member-4"))
    record = finish_round(cluster, run)
    assert list(record.updates) == cluster.members[:3]
    assert [(refusal.member, refusal.faulty) for refusal in record.refusals] == [
        ("member-4", False)
    ]
    assert cli("verify", cluster.run, "--replay").code == 0
    assert "hid its updates" in cli("rollback", cluster.run, "--without", "member-1").err


def test_a_faulty_second_server_costs_a_round_and_not_the_adapter(cluster):
    run = run_of(cluster)
    for name in cluster.members:
        run.receive(name, "train", reply(cluster, run, name))
    for _ in ("sketch", "sum"):
        run.advance(0, ())
        run_errand(cluster, run)
    ((errand, (kind, answer)),) = run.second_link._replies.items()
    run.second_link._replies = {errand: (kind, encode({"sum": decode(answer)["sum"].roll(1)}))}
    run.advance(0, ())
    assert "does not fit" in run.history.rounds[0].kept
    assert run.history.model == run.history.start.model


def test_the_coordinator_cannot_switch_hiding_off(cluster):
    with pytest.raises(InputError, match="has a second server"):
        run_of(cluster, **{"privacy.hide_updates": False})


@pytest.mark.slow
def test_from_invitations_to_a_finished_run_with_both_servers_killed(
    cli, tiny, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    rows = ({"prompt": f"say {number}", "response": str(number)} for number in range(20))
    (tmp_path / "rows.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    keys = {"privacy.hide_updates": True, "rounds": 3, "train.steps": 1}
    cli("init", "hub", "--address", f"127.0.0.1:{free_port()}", "--model", tiny, keys=keys)
    lines = cli("invite", "a", "b", "c", "--json").json["invitations"]
    (second_line,) = (
        cli("invite", "notary", "--second-server", "--json").json["invitations"].values()
    )
    assert "one second server" in cli("invite", "other", "--second-server").err
    assert "trains nothing" in cli("join", second_line, "--data", "rows.jsonl").err

    with ExitStack() as stack:

        def start(log, *arguments):
            output = stack.enter_context((tmp_path / log).open("ab"))
            command = [sys.executable, "-m", "fedrobust", *map(str, arguments)]
            process = subprocess.Popen(command, stdout=output, stderr=output)
            stack.callback(process.wait)
            stack.callback(process.kill)
            return process

        def wait_for(log, text):
            deadline = time.monotonic() + 240
            while text not in (tmp_path / log).read_text():
                assert time.monotonic() < deadline, (tmp_path / log).read_text()
                time.sleep(0.02)

        host = start("hub.log", "serve", "hub", "--out", "run")
        second = start("second.log", "join", second_line, "--yes")
        options = [
            "--yes",
            "--data",
            "rows.jsonl",
            "--model",
            tiny,
            "--set=defence.keep_best=false",
        ]
        members = [start(f"{name}.log", "join", line, *options) for name, line in lines.items()]

        wait_for("second.log", "the sketch for round 1")
        second.kill()
        second.wait()
        start("second.log", "join", "notary")
        wait_for("second.log", "the sum for round 2")
        host.kill()
        host.wait()
        host = start("hub.log", "serve", "hub", "--out", "run")
        assert [process.wait(240) for process in (host, *members)] == [0] * 4

    history = History.read(tmp_path / "run")
    assert [(record.kept, len(record.updates)) for record in history.rounds] == [(None, 3)] * 3
    assert read_roster(tmp_path / "a/roster.json").latest.second_server.name == "notary"
    assert cli("verify", "run", "--replay").code == 0
    assert sum(path.stat().st_size for path in (tmp_path / "notary").rglob("*.*")) < 20_000
