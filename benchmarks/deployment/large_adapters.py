"""Adapters of a 7B model's size on real processes: slow links that break, memory, and kills.

Name the parts to run. Each one's figures are kept in ``runs/large-adapters``.
"""

import json
import random
import shutil
import sys
import time
from collections.abc import Callable
from contextlib import closing, suppress
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from benchmarks.common.measuring import RUNS, publish, table
from benchmarks.deployment.kills import Processes
from fedrobust.ledger.history import History
from fedrobust.ledger.verification import problems
from fedrobust.runtimes.status import read_status
from fedrobust.settings import read_toml, to_dotted_keys, write_toml
from fedrobust.simulation.rehearsal.cluster import LocalCluster
from fedrobust.simulation.rehearsal.folders import COORDINATOR
from fedrobust.simulation.scenario.settings import Scenario, load_scenario
from fedrobust.testing import tiny_model

KEPT = RUNS / "large-adapters"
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
    only_host_hears_all = False

    def command(self, name: str) -> list[str]:
        if name == COORDINATOR:
            return super().command(name)
        hears = ["--hears", self.host] * (self.only_host_hears_all and name != self.host)
        return [
            sys.executable,
            "-m",
            "benchmarks.common.noise_member",
            str(self.folder / name),
            *hears,
        ]


def cluster_in(folder: Path, gossip: bool, keys: dict[str, Any]) -> NoiseCluster:
    """Its model folder has the tiny model's weights, which nobody loads, under a 7B's shape."""
    config = Path(tiny_model(folder / "model")) / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | LLAMA_7B))
    mode = {"schedule.mode": "gossip"} if gossip else {}
    scenario = load_scenario(JOB | mode | {"model.name": str(config.parent)} | keys)
    cluster = NoiseCluster(scenario, folder / "stage")
    for path in cluster.folder.glob("*/peer.toml"):  # ten peers share this machine's disk
        write_toml(path, to_dotted_keys(read_toml(path), Scenario) | {"keep": 2})
    return cluster


def everyone(cluster: LocalCluster) -> list[str]:
    return list(dict.fromkeys([cluster.host, *cluster.members]))


def adapter_mb(history: History) -> float:
    return history.store.path_of(history.start.model).stat().st_size / 1e6


def over_bad_links(folder: Path, *, gossip: bool) -> dict[str, Any]:
    n, rounds = (3, 2)
    keys = {"members.count": n, "rounds": rounds, "lora.rank": 16}
    cluster = cluster_in(folder, gossip, keys | {"members.megabits": 16, "members.cut_every": 30})
    began = time.monotonic()
    with closing(cluster.links()) as shaped, Processes(cluster) as processes:
        for name in everyone(cluster):
            processes.start(name)
        codes = [process.wait(3600) for process in processes.running.values()]
    ledgers = [
        History.read(cluster.folder / name / "run")
        for name in (cluster.members if gossip else [COORDINATOR])
    ]
    merges = [record for ledger in ledgers for record in ledger.rounds]
    carried = sum(link.up.carried + link.down.carried for link in shaped.links.values()) / 1e6
    if gossip:
        wanted = [
            {e.payload for r in own.rounds for e in r.updates.values()} | {own.model}
            for own in ledgers
        ]
        signed = [
            {m.envelope.payload for m in own.signed_messages if not m.envelope.phase}
            for own in ledgers
        ]
        made = [
            {m.envelope.payload for m in own.signed_messages if m.envelope.phase == "propose"}
            for own in ledgers
        ]
        count = 2 * sum(
            len(w.union(*signed) - s - m) for w, s, m in zip(wanted, signed, made, strict=True)
        )
    else:
        count = n * (2 * rounds + 1)
    return {
        "Adapter, MB": adapter_mb(ledgers[0]),
        "Members": n,
        "Merges with every member": f"{sum(len(r.updates) == n for r in merges)} of {len(merges)}",
        "Cuts of each link": min(link.cuts for link in shaped.links.values()),
        "MB carried": carried,
        "MB needed": (needed := count * adapter_mb(ledgers[0])),
        "Carried ÷ needed": carried / needed,
        "Seconds": time.monotonic() - began,
        "Different final adapters": len({own.model for own in ledgers}),
        "Processes that did not finish": sum(map(bool, codes)),
    }


def resident_mb(pids: list[int], field: str) -> float:
    lines = (line for pid in pids for line in Path(f"/proc/{pid}/status").read_text().splitlines())
    return sum(int(line.split()[1]) for line in lines if line.startswith(field)) * 1.024e-3


def memory(
    folder: Path, *, gossip: bool, n: int = 10, rank: int = 8, rounds: int = 10
) -> dict[str, Any]:
    keys = {"members.count": n, "rounds": rounds, "lora.rank": rank, "gossip.retry": 30.0}
    cluster, peaks = cluster_in(folder, gossip, keys), []
    cluster.only_host_hears_all = gossip
    with Processes(cluster) as processes:
        processes.start(host := cluster.host)
        processes.await_count(host, "ready" if gossip else "serving", 1)
        pids = [
            processes.running[host].pid,
            *(e["superlink"] for e in processes.events(host, "serving")),
        ]
        idle = resident_mb(pids, "VmRSS")
        for name in everyone(cluster)[1:]:
            processes.start(name)
        for number in range(1, rounds + 1):
            for pid in pids:
                Path(f"/proc/{pid}/clear_refs").write_text("5")  # which resets the peak
            processes.await_count(host, "merged", number, seconds=1800)
            peaks.append(resident_mb(pids, "VmHWM") - idle)
    history = History.read(cluster.run)
    updates = n * adapter_mb(history)
    return {
        "Members": n,
        "Adapter, MB": adapter_mb(history),
        "Fewest updates in a merge": min(len(record.updates) for record in history.rounds),
        "Idle, MB": idle,
        "Peak above idle in round 2, MB": peaks[1],
        "In the last round": peaks[-1],
        "In any round": max(peaks),
        "That ÷ a round's updates": max(peaks) / updates,
        "Rounds": rounds,
        "Disk at the end, MB": sum(p.stat().st_size for p in cluster.run.rglob("*")) / 1e6,
        "Problems found by `verify`": len(list(problems(history, pruned=False))),
    }


def is_transferring(cluster: LocalCluster, victim: str, since: float) -> bool:
    live = read_status(cluster.run) or {}
    nodes = live.get("nodes", []) if live.get("time", 0) > max(since, time.time() - 0.3) else []
    concerned = (n for n in nodes if victim == n["organisation"] or victim not in cluster.members)
    return any((own := n["transfer"]) and 0 < own["done"] < 0.9 * own["size"] for n in concerned)


def with_kills(folder: Path) -> dict[str, Any]:
    keys = {"members.count": 3, "rounds": 8, "lora.rank": 8, "members.megabits": 64}
    cluster, rng, found = cluster_in(folder, False, keys), random.Random(0), []
    for wanted in (20, 0):
        kills = 0
        with closing(cluster.links()) as shaped, Processes(cluster) as processes:
            for name in everyone(cluster):
                processes.start(name)
            while kills < wanted and processes.running[COORDINATOR].poll() is None:
                victim = rng.choice([COORDINATOR, "superlink", *cluster.members])
                since = time.time()
                while processes.running[COORDINATOR].poll() is None:
                    if is_transferring(cluster, victim, since):
                        processes.kill_and_restart(victim)
                        kills += 1
                        break
                    time.sleep(0.05)
            codes = [process.wait(1800) for process in processes.running.values()]
        carried = sum(link.up.carried + link.down.carried for link in shaped.links.values())
        found.append((kills, History.read(cluster.run), carried, sum(map(bool, codes))))
        if wanted:
            faults = len(list(problems(found[0][1], pruned=False)))
            for path in [cluster.run, *cluster.folder.glob("*/state")]:
                shutil.rmtree(path)
    (kills, killed, carried, failed), (_, calm, needed, _) = found
    return {
        "Kills": kills,
        "Adapter, MB": adapter_mb(calm),
        "The adapter's hash, with kills": killed.model[:16],
        "With none": calm.model[:16],
        "Bytes carried with kills ÷ with none": carried / needed,
        "Processes that did not finish": failed,
        "Problems found by `verify`": faults,
    }


PARTS: dict[str, tuple[str, str, Callable[[Path], dict[str, Any]]]] = {
    "server-links": (LINKS, "Server", partial(over_bad_links, gossip=False)),
    "gossip-links": (LINKS, "Gossip", partial(over_bad_links, gossip=True)),
    "server-memory": (MEMORY, "Coordinator", partial(memory, gossip=False)),
    "peer-memory": (MEMORY, "Peer", partial(memory, gossip=True)),
    "few-memory": (
        MEMORY,
        "Coordinator, few",
        partial(memory, gossip=False, n=4, rank=16, rounds=4),
    ),
    "kills": (KILLS, "Server", with_kills),
}
TITLES = {LINKS: "Slow links that break", MEMORY: "Memory", KILLS: "Kills during transfers"}


def main(names: list[str]) -> None:
    KEPT.mkdir(parents=True, exist_ok=True)
    for name in names:
        with TemporaryDirectory() as scratch:
            (KEPT / f"{name}.json").write_text(json.dumps(PARTS[name][2](Path(scratch))))
    sections = []
    for method, title in TITLES.items():
        columns = {}
        for name, (own, heading, _) in PARTS.items():
            with suppress(FileNotFoundError):
                columns |= (
                    {heading: json.loads((KEPT / f"{name}.json").read_text())}
                    if own == method
                    else {}
                )
        rows = (
            [key, *(own[key] for own in columns.values())]
            for key in next(iter(columns.values()), ())
        )
        sections += [f"## {title}", method, table(["", *columns], rows)] if columns else []
    del sys.argv[1:]
    publish("large-adapters", "Large adapters", METHOD, *sections)


if __name__ == "__main__":
    main(sys.argv[1:] or list(PARTS))
