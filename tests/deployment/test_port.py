"""One real server, with its SuperLink. After each abuse, the run must go on.

Tests that leave it as they found it share one, and can run in any order.
"""

import os
import shutil
import signal
import ssl
import time
from contextlib import closing, contextmanager
from datetime import UTC, datetime

import httpx
import pytest

from benchmarks.deployment.kills import Processes
from fedrobust import InputError
from fedrobust.errors import RefusedError
from fedrobust.flower import fleet
from fedrobust.flower.superlink import free_port
from fedrobust.identity import amendments, certificates, keyring
from fedrobust.ledger.history import History
from fedrobust.runtimes import versions
from fedrobust.runtimes.https import LinkLostError
from fedrobust.runtimes.node import connection
from fedrobust.runtimes.node.process import MemberNode
from fedrobust.runtimes.transfers import Reference
from fedrobust.simulation.rehearsal.links import ShapedLinks
from tests.deployment.staging import Puppet, local_cluster, quiet


class Served:
    def __init__(self, cluster, processes, metrics):
        self.cluster, self.processes, self.metrics = cluster, processes, metrics
        self.nodes = [Puppet(cluster, name) for name in cluster.members]
        self.bad, self.roster = self.nodes[0], cluster.folder / "roster.json"
        for node in self.nodes:
            node.connection.activate()

    def round(self, nodes):
        """These nodes answer. Returns the merge that follows."""
        before = len(self.processes.events("coordinator", "merged"))
        for node in nodes:
            node.answer()
        self.until("merged", before + 1)
        return History.read(self.cluster.run).rounds[-1]

    def until(self, event, count):
        self.processes.await_count("coordinator", event, count)

    def agree(self):
        count = len(self.processes.events("coordinator", "roster"))
        for name in self.cluster.members[1:]:
            amendments.sign(self.roster, self.cluster.folder / name / "keys")
        self.until("roster", count + 1)

    def post(self, route, headers):
        own = self.bad.settings
        trust = ssl.create_default_context(cafile=own.authority)
        url = f"https://{own.coordinator}{route}"
        return httpx.post(url, headers=fleet.MEDIA_HEADERS | headers, verify=trust, trust_env=False)


pytestmark = pytest.mark.slow


@contextmanager
def serving(tiny, folder):
    cluster = local_cluster(tiny, folder, rounds=100, **{"members.count": 5, "lora.rank": 48})
    metrics = f"127.0.0.1:{free_port()}"
    with (cluster.folder / "coordinator/federation.toml").open("a") as file:
        file.write(f'metrics = "{metrics}"\nkeep = 2\n')
    with Processes(cluster) as processes:
        processes.start("coordinator")
        processes.await_count("coordinator", "serving", 1)
        yield Served(cluster, processes, metrics)


@pytest.fixture(scope="module")
def served(tiny, tmp_path_factory):
    with serving(tiny, tmp_path_factory.mktemp("served")) as shared:
        yield shared


def test_an_unknown_key_is_turned_away(served, tmp_path):
    keyring.initialise(tmp_path, "member-1", 1)
    with pytest.raises(InputError, match=r"not in version \d of the coordinator's roster"):
        Puppet(served.cluster, "member-1", key=tmp_path).connection.activate()
    stolen = {fleet.KEY_HEADER: fleet.key_header(served.bad.key.link.public_key())}
    headers = fleet.credentials(keyring.read_node_key(tmp_path).link) | stolen
    assert served.post(fleet.PULL, headers).status_code == 401
    assert len(served.round(served.nodes).updates) == 5


def test_no_member_reaches_administration_or_an_app(served):
    control = ["control/start-run", "control/register-node", "fleet/../control/list-runs"]
    objects = ["fleet/get-fab", "fleet/register-node", "fleet/confirm-message-received"]
    for route in (*control, *objects, "runtime/acquire-task"):
        response = served.post(f"/v1/{route}", fleet.credentials(served.bad.key.link))
        assert (response.status_code, "only the roster's nodes" in response.text) == (404, True)
    with pytest.raises(LinkLostError):  # an instruction for another node, rather than a reply
        served.bad.connection.post(fleet.PUSH, fleet.reply_body(1, fleet.SUPERLINK, b"app", ""))
    assert len(served.round(served.nodes).updates) == 5


def test_a_forged_update_and_a_replayed_one_are_refused(served):
    first = served.bad.pull()
    with pytest.raises(RefusedError, match="signature"):
        served.bad.connection.push(
            first, served.bad.reply(first.frame, key=served.nodes[1].key.signer)
        )
    assert served.round(served.nodes[1:]).f == 0
    with pytest.raises(RefusedError, match="replay"):
        served.bad.connection.push(served.bad.pull(), served.bad.reply(first.frame))
    record = served.round(served.nodes[1:])
    assert (len(record.updates), record.refusals[0].member) == (4, "member-1")


def test_an_oversize_message_is_cut_off(served):
    delivery = served.bad.pull()
    with pytest.raises((RefusedError, LinkLostError)):  # the port may close while it is being sent
        served.bad.connection.push(delivery, bytes(8 << 20))
    scraped = httpx.get(f"http://{served.metrics}/metrics", trust_env=False).text
    assert 'fedrobust_turned_away_total{cause="oversize"} 1.0' in scraped
    served.bad.connection.activate()
    assert len(served.round(served.nodes).updates) == 5
    scraped = httpx.get(f"http://{served.metrics}/metrics", trust_env=False).text
    assert "fedrobust_update_bytes" in scraped


def test_transfers_resume_after_a_restart_and_a_cut(served, monkeypatch):
    class Killed(Exception):
        pass

    def kill(stage, done, total):
        if total / 4 < done < total:
            raise Killed(stage)

    def note(stage, done, total):
        seen.setdefault(stage, []).append(done / total)

    def note_and_cut(*progress):
        if "Uploading" not in seen:
            shaped.drop("member-1", 0.2)
        note(*progress)

    def started(progress):
        node = Puppet(served.cluster, "member-1", progress, proxy=f"http://{address}")
        node.connection.activate()
        return node

    monkeypatch.setattr(connection, "_FIRST_PART_BYTES", 1 << 16)
    address, own, seen = f"127.0.0.1:{free_port()}", served.bad.settings, {}
    shutil.rmtree(served.cluster.folder / "member-1/incoming", ignore_errors=True)
    with closing(ShapedLinks({"member-1": address}, {own.coordinator: ""}, 8)) as shaped:
        with pytest.raises(Killed, match="Downloading"):
            started(kill).pull()
        started(note).pull()
        with pytest.raises(Killed, match="Uploading"):
            started(kill).answer()
        assert len(served.round([started(note_and_cut), *served.nodes[1:]]).updates) == 5
    assert shaped.links["member-1"].cuts
    assert [min(shares) > 1 / 4 for shares in seen.values()] == [True, True]
    served.bad.connection.activate()


def test_a_node_gets_only_its_own_task_and_a_spoilt_upload_is_made_again(served):
    delivery, own = served.bad.pull(), served.bad.connection
    other = History.read(served.cluster.run).start.model[::-1]
    with pytest.raises(LinkLostError):
        own._download_rest(Reference(other, 9))
    reference = Reference.to(reply := served.bad.reply(delivery.frame))
    assert own._upload_part(reference, 5, b"out of place") == 0
    assert own._upload_part(reference, 0, b"spoilt") == 6
    with pytest.raises(LinkLostError):
        own.push(delivery, reply)
    own.activate()
    assert len(served.round(served.nodes).updates) == 5


@pytest.mark.parametrize(
    ("header", "version", "outdated"),
    [
        ({}, 1, "member-1's node 1"),
        ({versions.VERSION_HEADER: "1"}, 1, "member-1's node 1"),
        ({versions.VERSION_HEADER: "5"}, 5, "the coordinator"),
    ],
)
def test_the_coordinator_refuses_a_node_of_another_version(served, header, version, outdated):
    response = served.post(fleet.ACTIVATE, fleet.credentials(served.bad.key.link) | header)
    assert (response.status_code, response.headers[versions.VERSION_HEADER]) == (401, "4")
    assert response.text == (
        f"Protocol versions differ: member-1's node 1 speaks version {version}, and the "
        f"coordinator speaks version 4. Whoever runs {outdated} must upgrade fedrobust"
    )
    assert len(served.round(served.nodes).updates) == 5


def test_a_later_node_stops_at_a_real_coordinator(served, monkeypatch):
    monkeypatch.setattr(versions, "PROTOCOL_VERSION", versions.PROTOCOL_VERSION + 1)
    with pytest.raises(InputError, match="Whoever runs the coordinator must upgrade"):
        served.bad.connection.activate()


def test_a_node_is_told_its_own_weight_and_why(served, cli):
    served.bad.size = 10
    record = served.round(served.nodes)
    served.bad.size = 1e-3
    (bad,), (good,) = (n.connection.weighings(record.number - 1) for n in served.nodes[:2])
    assert (bad.weight, bad.reason) == (record.weights["member-1"], record.reasons["member-1"])
    assert (bad.weight < bad.even, good.reason) == (True, "")
    assert cli("doctor", served.cluster.folder / "member-2").code == 0


def test_a_second_node_takes_turns_and_adds_no_weight(served):
    keyring.initialise(keys := served.cluster.folder / "member-1/keys", "member-1", 2)
    amendments.rotate(served.roster, keys)
    served.agree()
    second = Puppet(served.cluster, "member-1", key=keyring.node_path(keys, 2))
    second.connection.activate()
    for node in (served.bad, second, served.bad):
        record = served.round([node, *served.nodes[1:]])
        assert len(record.updates) == 5
        assert record.updates["member-1"].is_signed_by([node.key.signer.public])
    second.connection.close()


def test_a_certificate_is_renewed_with_no_restart_and_a_strange_one_is_named(served, tmp_path):
    certificates.issue(served.cluster.folder / "coordinator/tls", [], days=1)
    served.until("certificate", 1)
    own = served.bad.settings
    host, port = own.coordinator.split(":")
    (tmp_path / "served.crt").write_text(ssl.get_server_certificate((host, int(port))))
    assert (certificates.expiry(tmp_path / "served.crt") - datetime.now(UTC)).days == 0
    certificates.issue(tmp_path, [host], days=1)
    with pytest.raises(InputError, match="set authority"):
        Puppet(served.cluster, "member-2", authority=tmp_path / "ca.crt").connection.activate()


def test_no_text_of_an_exception_leaves_a_member(served, tmp_path):
    class Broken:
        revision = ""

        def __init__(self, *_, **__):
            pass

        def answer(self, *_):
            raise KeyError("a patient's name")

    with pytest.raises(KeyError):
        MemberNode(served.nodes[1].settings, tmp_path, quiet).run(Broken)
    assert served.processes.events("coordinator", "stopped")[0]["problem"] == "other"
    stored = (path for path in served.cluster.run.parent.rglob("*") if path.is_file())
    assert not any(b"patient" in path.read_bytes() for path in stored)
    served.nodes[1].connection.activate()


def test_revocation_retention_status_and_a_clean_stop(tiny, tmp_path, cli):
    with serving(tiny, tmp_path) as own:
        check_revocation(own)
        check_retention_and_status(own, cli)
        check_stop(own, cli)


def check_revocation(own):
    before = own.roster.read_bytes()
    own.bad.answer()
    amendments.revoke(own.roster, "member-1")
    own.agree()
    own.roster.write_bytes(before)
    own.until("ignored", 1)
    with pytest.raises(InputError, match="turned this node away"):
        own.bad.connection.activate()
    assert list(own.round(own.nodes[1:]).updates) == own.cluster.members[1:]


def check_retention_and_status(own, cli):
    for _ in range(3):
        own.round(own.nodes[1:])
    assert len([*own.cluster.run.glob("objects/*")]) <= 2 * 8 + 3
    deadline, live = time.monotonic() + 60, None
    while not (live and live["version"]) and time.monotonic() < deadline:
        live = cli("status", own.cluster.run, "--json").json["live"]
    assert {node["organisation"] for node in live["nodes"] if node["live"]} >= {"member-3"}
    assert "Last error" in cli("status", own.cluster.run.parent).out


def check_stop(own, cli):
    superlink = own.processes.events("coordinator", "serving")[-1]["superlink"]
    own.processes.running["coordinator"].send_signal(signal.SIGINT)
    assert own.processes.running["coordinator"].wait(60) == 130
    with pytest.raises(ProcessLookupError):
        os.kill(superlink, 0)
    assert cli("status", own.cluster.run, "--json").json["live"] is None
    assert cli("verify", own.cluster.run, "--pruned", "--replay").code == 0
