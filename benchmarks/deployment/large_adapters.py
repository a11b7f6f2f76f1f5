"""Adapters of a 7B model's size on real processes: slow links that break, memory, and kills.

Name the parts to run. Each one's figures are kept in ``runs/large-adapters``.
"""

import json
import random
import shutil
import sys
import time
from collections.abc import Callable, Iterable
from contextlib import closing
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

from benchmarks.common.measuring import RUNS, publish, table
from benchmarks.deployment.kills import SUPERLINK, Processes
from fedrobust.ledger.history import History
from fedrobust.ledger.verification import problems
from fedrobust.runtimes.status import read_status
from fedrobust.settings import read_toml, to_dotted_keys, write_toml
from fedrobust.simulation.rehearsal.cluster import LocalCluster
from fedrobust.simulation.rehearsal.folders import COORDINATOR
from fedrobust.simulation.scenario.settings import Scenario, load_scenario
from fedrobust.testing import tiny_model

STORED = RUNS / "large-adapters"
LLAMA_7B = {
    "hidden_size": 4096,
    "intermediate_size": 11008,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 32,
    "head_dim": 128,
}
JOB = {
    "lora.top_layers": 0,
    "lora.modules": ["all-linear"],
    "defence.keep_best": False,
    "data.test_rows": 12,
}

METHOD = """\
Real processes over TLS on loopback, with the default defence. The adapter is that of Llama 2 7B on
every linear layer. Members load no model: their updates are seeded noise, so no round waits for
training and none has anything to review."""
LINKS = """\
Each member's link carries 2 MB/s each way, shared by its connections, and is cut every 30 s. Bytes
are those that members received and sent, TLS included. A server needs each version once down and
each update once up. In gossip, a peer needs every other's update of each step, their closing
updates and the proposal, each of which is counted once down and once up."""
MEMORY = """\
Resident memory. The coordinator's includes its SuperLink's. Idle is the process when it is ready,
before any other has started. The peer hears the nine others, which hear only it."""
KILLS = """\
Three members at 8 MB/s. Each `kill -9` is of the coordinator, its SuperLink or a member, drawn at
random, at a moment when `status` shows a transfer that is under way. The same command is then run
again. The other run has no kills."""


class NoiseCluster(LocalCluster):
    """A cluster whose members load no model, and send noise."""

    only_host_hears_all = False

    def command(self, name: str) -> list[str]:
        if name == COORDINATOR:
            return super().command(name)
        command = [sys.executable, "-m", "benchmarks.common.noise_member", str(self.folder / name)]
        if self.only_host_hears_all and name != self.host:
            command += ["--hears", self.host]
        return command


def make_cluster(folder: Path, keys: dict[str, Any], *, gossip: bool) -> NoiseCluster:
    """The model's folder has the tiny model's weights, which nobody loads, under a 7B's shape."""
    config = Path(tiny_model(folder / "model")) / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | LLAMA_7B))
    mode = {"schedule.mode": "gossip"} if gossip else {}
    scenario = load_scenario(JOB | mode | {"model.name": str(config.parent)} | keys)
    cluster = NoiseCluster(scenario, folder / "stage")
    for path in cluster.folder.glob("*/peer.toml"):  # ten peers share this machine's disk
        write_toml(path, to_dotted_keys(read_toml(path), Scenario) | {"keep": 2})
    return cluster


def process_names(cluster: LocalCluster) -> list[str]:
    """The host, which is the coordinator or a peer, and then the other members."""
    return [cluster.host, *(name for name in cluster.members if name != cluster.host)]


def adapter_mb(history: History) -> float:
    return history.store.path_of(history.start.model).stat().st_size / 1e6


def bytes_carried(links: Iterable[Any]) -> int:
    return sum(link.up.carried + link.down.carried for link in links)


def count_gossip_transfers(ledgers: list[History]) -> int:
    """Count the adapters that peers had to fetch, each once down and once up."""
    signed_updates = [_signed_payloads(ledger, proposals=False) for ledger in ledgers]
    fetched = 0
    for ledger, sent in zip(ledgers, signed_updates, strict=True):
        needed = {ledger.model}.union(*signed_updates)
        for record in ledger.rounds:
            needed.update(envelope.payload for envelope in record.updates.values())
        fetched += len(needed - sent - _signed_payloads(ledger, proposals=True))
    return 2 * fetched


def _signed_payloads(ledger: History, *, proposals: bool) -> set[str]:
    """The hashes of the proposals that a peer has signed, or else of the updates."""
    envelopes = [message.envelope for message in ledger.signed_messages]
    if proposals:
        return {envelope.payload for envelope in envelopes if envelope.phase == "propose"}
    return {envelope.payload for envelope in envelopes if not envelope.phase}


def measure_bad_links(folder: Path, *, gossip: bool) -> dict[str, Any]:
    members = 3
    rounds = 2
    keys = {
        "members.count": members,
        "rounds": rounds,
        "lora.rank": 16,
        "members.megabits": 16,
        "members.cut_every": 30,
    }
    cluster = make_cluster(folder, keys, gossip=gossip)
    began = time.monotonic()
    with closing(cluster.links()) as shaped, Processes(cluster) as processes:
        for name in process_names(cluster):
            processes.start(name)
        failures = processes.count_failures(seconds=3600)

    ledger_owners = cluster.members if gossip else [COORDINATOR]
    ledgers = [History.read(cluster.folder / name / "run") for name in ledger_owners]
    merges = [record for ledger in ledgers for record in ledger.rounds]
    full_merges = sum(len(record.updates) == members for record in merges)
    # With a server, a member gets a model and sends an update each round, then gets the last model.
    transfers = count_gossip_transfers(ledgers) if gossip else members * (2 * rounds + 1)
    needed_mb = transfers * adapter_mb(ledgers[0])
    carried_mb = bytes_carried(shaped.links.values()) / 1e6
    return {
        "Adapter, MB": adapter_mb(ledgers[0]),
        "Members": members,
        "Merges with every member": f"{full_merges} of {len(merges)}",
        "Cuts of each link": min(link.cuts for link in shaped.links.values()),
        "MB carried": carried_mb,
        "MB needed": needed_mb,
        "Carried ÷ needed": carried_mb / needed_mb,
        "Seconds": time.monotonic() - began,
        "Different final adapters": len({ledger.model for ledger in ledgers}),
        "Processes that did not finish": failures,
    }


def resident_mb(pids: list[int], field: str) -> float:
    """Add up a field of the processes' status: ``VmRSS`` for now, or ``VmHWM`` for the peak."""
    kibibytes = 0
    for pid in pids:
        for line in Path(f"/proc/{pid}/status").read_text().splitlines():
            if line.startswith(field):
                kibibytes += int(line.split()[1])
    return kibibytes * 1.024e-3


def measure_memory(
    folder: Path, *, gossip: bool, members: int = 10, rank: int = 8, rounds: int = 10
) -> dict[str, Any]:
    keys = {"members.count": members, "rounds": rounds, "lora.rank": rank, "gossip.retry": 30.0}
    cluster = make_cluster(folder, keys, gossip=gossip)
    cluster.only_host_hears_all = gossip
    host, *others = process_names(cluster)
    peaks = []
    with Processes(cluster) as processes:
        processes.start(host)
        processes.await_count(host, "ready" if gossip else "serving", 1)
        pids = [processes.running[host].pid]
        pids += [entry["superlink"] for entry in processes.events(host, "serving")]
        idle = resident_mb(pids, "VmRSS")
        for name in others:
            processes.start(name)
        for number in range(1, rounds + 1):
            for pid in pids:
                Path(f"/proc/{pid}/clear_refs").write_text("5")  # which resets the peak
            processes.await_count(host, "merged", number, seconds=1800)
            peaks.append(resident_mb(pids, "VmHWM") - idle)

    history = History.read(cluster.run)
    updates_mb = members * adapter_mb(history)
    return {
        "Members": members,
        "Adapter, MB": adapter_mb(history),
        "Fewest updates in a merge": min(len(record.updates) for record in history.rounds),
        "Idle, MB": idle,
        "Peak above idle in round 2, MB": peaks[1],
        "In the last round": peaks[-1],
        "In any round": max(peaks),
        "That ÷ a round's updates": max(peaks) / updates_mb,
        "Rounds": rounds,
        "Disk at the end, MB": sum(path.stat().st_size for path in cluster.run.rglob("*")) / 1e6,
        "Problems found by `verify`": len(list(problems(history, pruned=False))),
    }


def is_transferring(cluster: LocalCluster, victim: str, since: float) -> bool:
    """Whether a fresh status shows a transfer that killing ``victim`` would break."""
    status = read_status(cluster.run) or {}
    if status.get("time", 0) <= max(since, time.time() - 0.3):
        return False
    for node in status.get("nodes", []):
        if victim in cluster.members and victim != node["organisation"]:
            continue
        transfer = node["transfer"]
        if transfer and 0 < transfer["done"] < 0.9 * transfer["size"]:
            return True
    return False


class KilledRun(NamedTuple):
    kills: int
    history: History
    bytes_carried: int
    failures: int


def run_with_kills(cluster: LocalCluster, max_kills: int) -> KilledRun:
    """Run the cluster to its end, and kill random processes while they transfer."""
    rng = random.Random(0)
    kills = 0
    with closing(cluster.links()) as shaped, Processes(cluster) as processes:
        for name in process_names(cluster):
            processes.start(name)
        while kills < max_kills and processes.running[COORDINATOR].poll() is None:
            victim = rng.choice([COORDINATOR, SUPERLINK, *cluster.members])
            since = time.time()
            while processes.running[COORDINATOR].poll() is None:
                if is_transferring(cluster, victim, since):
                    processes.kill_and_restart(victim)
                    kills += 1
                    break
                time.sleep(0.05)
        failures = processes.count_failures(seconds=1800)
    carried = bytes_carried(shaped.links.values())
    return KilledRun(kills, History.read(cluster.run), carried, failures)


def measure_kills(folder: Path) -> dict[str, Any]:
    keys = {"members.count": 3, "rounds": 8, "lora.rank": 8, "members.megabits": 64}
    cluster = make_cluster(folder, keys, gossip=False)
    killed = run_with_kills(cluster, max_kills=20)
    problem_count = len(list(problems(killed.history, pruned=False)))

    for path in [cluster.run, *cluster.folder.glob("*/state")]:
        shutil.rmtree(path)
    unbroken = run_with_kills(cluster, max_kills=0)
    return {
        "Kills": killed.kills,
        "Adapter, MB": adapter_mb(unbroken.history),
        "The adapter's hash, with kills": killed.history.model[:16],
        "With none": unbroken.history.model[:16],
        "Bytes carried with kills ÷ with none": killed.bytes_carried / unbroken.bytes_carried,
        "Processes that did not finish": killed.failures,
        "Problems found by `verify`": problem_count,
    }


class Part(NamedTuple):
    """A measurement, which makes one column in one section of the page."""

    method: str
    """The text that opens its section."""
    heading: str
    measure: Callable[[Path], dict[str, Any]]


PARTS = {
    "server-links": Part(LINKS, "Server", partial(measure_bad_links, gossip=False)),
    "gossip-links": Part(LINKS, "Gossip", partial(measure_bad_links, gossip=True)),
    "server-memory": Part(MEMORY, "Coordinator", partial(measure_memory, gossip=False)),
    "peer-memory": Part(MEMORY, "Peer", partial(measure_memory, gossip=True)),
    "few-memory": Part(
        MEMORY,
        "Coordinator, few",
        partial(measure_memory, gossip=False, members=4, rank=16, rounds=4),
    ),
    "kills": Part(KILLS, "Server", measure_kills),
}
TITLES = {LINKS: "Slow links that break", MEMORY: "Memory", KILLS: "Kills during transfers"}


def page_section(method: str, title: str) -> list[str]:
    """A section's heading, text and table, or nothing if none of its parts is stored."""
    columns = {}
    for name, part in PARTS.items():
        path = STORED / f"{name}.json"
        if part.method == method and path.exists():
            columns[part.heading] = json.loads(path.read_text())
    if not columns:
        return []
    rows = []
    for label in next(iter(columns.values())):
        rows.append([label, *(figures[label] for figures in columns.values())])
    return [f"## {title}", method, table(["", *columns], rows)]


def main(names: list[str]) -> None:
    STORED.mkdir(parents=True, exist_ok=True)
    for name in names:
        with TemporaryDirectory() as scratch:
            figures = PARTS[name].measure(Path(scratch))
            (STORED / f"{name}.json").write_text(json.dumps(figures))

    sections = []
    for method, title in TITLES.items():
        sections += page_section(method, title)
    del sys.argv[1:]  # the page has every stored part, so its command names none
    publish("large-adapters", "Large adapters", METHOD, *sections)


if __name__ == "__main__":
    main(sys.argv[1:] or list(PARTS))
