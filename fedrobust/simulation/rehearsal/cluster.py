"""A scenario as a real deployment on loopback. Its folders are what each party would have."""

import os
import re
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit
from urllib.request import getproxies

from fedrobust import files
from fedrobust.attacks.network import OnGossip
from fedrobust.data.samples import Sample
from fedrobust.errors import FedrobustError, InputError, quote
from fedrobust.flower.superlink import free_port
from fedrobust.identity import amendments, certificates, keyring
from fedrobust.identity.roster import NAME
from fedrobust.ledger.history import History
from fedrobust.ledger.resuming import require_same
from fedrobust.ledger.store import DATABASE
from fedrobust.ledger.verification import ADAPTER
from fedrobust.runtimes.job import Job
from fedrobust.runtimes.node.settings import PeerFile, load_own_file
from fedrobust.settings import dotted, fields, read_toml, write_toml
from fedrobust.simulation.network.clock import drops_out
from fedrobust.simulation.rehearsal.links import ShapedLinks
from fedrobust.simulation.scenario.corpus import samplers
from fedrobust.simulation.scenario.identity import defaults
from fedrobust.simulation.scenario.settings import Scenario
from fedrobust.simulation.scenario.setup import prepare
from fedrobust.training.settings import RecordPrivacy, Weights

DEMO = {"attack.name": "sign_flip", "members.count": 4, "rounds": 4}
COORDINATOR, SCENARIO = "coordinator", "scenario.toml"
MOST_MEMBERS = 32
"""Each is a process that holds the whole model."""

_LONGEST_AWAY_SECONDS = 60
"""Long enough for the coordinator to count a node as away."""


class LocalCluster:
    """The files and processes of a coordinator and its members."""

    def __init__(self, scenario: Scenario, folder: Path) -> None:
        path = folder / SCENARIO
        stored = dotted(read_toml(path), Scenario) if path.exists() else {}
        self._setup, self.folder = prepare(scenario, recorded=stored), folder.absolute()
        if scenario.defence.spot_check:
            raise InputError(
                "A rehearsal's members are real nodes, whose answers a person checks. Leave out "
                "defence.spot_check, and run `fedrobust spot-check` on a member's folder."
            )
        if (members := self._setup.scenario.members).count > MOST_MEMBERS:
            raise InputError(
                f"A rehearsal has at most {MOST_MEMBERS} members. Lower members.count."
            )
        self._gossip = scenario.schedule.mode == "gossip"
        self.host = self._setup.datasets.honest[0] if self._gossip else COORDINATOR
        """Whose log and run folder are shown."""
        self.run = folder / self.host / "run"
        self.members = list(self._setup.datasets.rows)
        self.attackers = list(self._setup.datasets.poisoned)
        if isinstance(self._setup.attack, OnGossip):
            raise InputError(f"{scenario.attack.name} runs only in `fedrobust simulate`.")
        for name in (name for name in self.members if not re.fullmatch(NAME, name)):
            raise InputError(f"{quote(name)} cannot be a name in a roster. Set members.names.")
        keys = dotted(scenario.model_dump(), Scenario) | self._setup.planned
        keys |= {"members.count": members.count, "members.names": members.names}
        keys = {key: value for key, value in keys.items() if value is not None}
        if stored:
            require_same(stored, keys, defaults(), folder)
        elif folder.is_dir() and any(folder.iterdir()):
            raise InputError(f"{folder} is not empty, and holds no rehearsal. Name another folder.")
        else:
            self._set_up(keys)
            write_toml(path, keys)

    def command(self, name: str) -> list[str]:
        """What the coordinator or a member runs."""
        own = self.folder / name
        if name in self.attackers:
            arguments = ["fedrobust.simulation.rehearsal.attacker", self.folder / SCENARIO, own]
        elif name == COORDINATOR:
            arguments = ["fedrobust", "serve", own / "federation.toml", "--out", own / "run"]
        elif self._gossip:
            arguments = ["fedrobust", "peer", own / "peer.toml", "--out", own / "run"]
        else:
            arguments = ["fedrobust", "join", own / "member.toml", "--out", own / "state"]
        return [sys.executable, "-m", *map(str, arguments)]

    def environment(self, threads: int) -> dict[str, str]:
        """For the processes. A company's proxy is not on the way to loopback, but their own is."""
        bypassed = ",".join(filter(None, [getproxies().get("no"), "127.0.0.1"]))
        own = {"no_proxy": bypassed, "no_grpc_proxy": ""}
        return {"OMP_NUM_THREADS": str(threads)} | os.environ | own

    def links(self) -> ShapedLinks:
        """Start the proxies that the members' files name."""
        own = {name: load_own_file(self.folder / name) for name in self.members}
        proxies = {name: urlsplit(each.proxy).netloc for name, each in own.items() if each.proxy}
        targets = {
            str(each.listen if isinstance(each, PeerFile) else each.coordinator): name
            if self._gossip
            else COORDINATOR
            for name, each in own.items()
        }
        members = self._setup.scenario.members
        return ShapedLinks(proxies, targets, members.megabits, members.cut_every)

    def perform(self) -> None:
        """Start everyone, and wait. The host logs here, and the others to their folders."""
        environment, running = (
            self.environment(max(1, (os.cpu_count() or 1) // len(self.members))),
            {},
        )
        with ExitStack() as stack:
            dropouts = self._dropouts(stack.enter_context(closing(self.links())))
            for name in dict.fromkeys([self.host, *self.members]):
                log = stack.enter_context((self.folder / name / "log.txt").open("ab"))
                errors = None if name == self.host else log
                running[name] = process = subprocess.Popen(
                    self.command(name), stdout=log, stderr=errors, env=environment
                )
                stack.callback(process.wait)
            for process in running.values():
                stack.callback(process.terminate)
            while any(running[name].poll() != 0 for name in self._awaited()):
                for name in (name for name, process in running.items() if process.poll()):
                    where = "above" if name == self.host else f"in {self.folder / name / 'log.txt'}"
                    raise FedrobustError(f"{name} stopped, and its error is {where}.")
                next(dropouts)
                time.sleep(0.2)

    def _dropouts(self, links: ShapedLinks) -> Iterator[None]:
        """At each new version of the host's, take down the links of those who drop out of it."""
        scenario, database, seen, version = self._setup.scenario, self.run / DATABASE, 0, -1
        while True:
            watched = scenario.members.dropout and database.exists()
            if watched and seen != (seen := database.stat().st_mtime_ns):
                history = History.find(self.run)
                if history and version != (version := len(history.rounds)) < scenario.rounds:
                    for name in (n for n in links.links if drops_out(scenario, n, version)):
                        links.drop(name, min(scenario.schedule.deadline, _LONGEST_AWAY_SECONDS))
            yield

    def _awaited(self) -> list[str]:
        """A member with the shared adapter is choosing its own. One without it is too late."""
        honest = self._setup.datasets.honest
        if self._gossip:
            return honest
        return [COORDINATOR, *(n for n in honest if (self.folder / n / "state" / ADAPTER).exists())]

    def _set_up(self, keys: dict[str, Any]) -> None:
        host, roster = self.folder / COORDINATOR, self.folder / "roster.json"
        for name in dict.fromkeys([self.host, *self.members]):
            keyring.initialise(self.folder / name / "keys", name, int(name in self.members))
        own_keys = [self.folder / name / "keys" for name in self.members]
        amendments.propose(roster, None if self._gossip else host / "keys", own_keys)
        for folder in own_keys:
            amendments.sign(roster, folder)

        job = {key: keys[key] for key, _ in fields(Job) if key in keys}
        if every := self._setup.scenario.defence.score_every:
            job["defence.score_every"] = every
        model = [f"model.{key}" for key in ("name", "revision", *Weights.model_fields)]
        model += ["evaluation.metric", "defence.distil"]
        node = {key: keys[key] for key in model if key in keys}
        node |= {"roster": "../roster.json", "policy.share_signatures": keys["defence.signatures"]}
        nodes = {name: node | self._material(name, keys) for name in self.members}
        for name in self.members if keys.get("defence.keep_best") is False else self.attackers:
            nodes[name]["defence.keep_best"] = False
        for name in self.attackers:
            nodes[name]["defence.distil"] = False
        for name, own in nodes.items():
            own["data.screen"] = name not in self.attackers and self._setup.scenario.screens(name)
            if self._setup.scenario.shares_updates(name):
                own["policy.share_updates"] = True
        for name in filter(self._setup.scenario.privacy.covers, self._setup.datasets.honest):
            private = (f"privacy.{key}" for key in RecordPrivacy.model_fields)
            nodes[name] |= {key: keys[key] for key in private if key in keys}
        if any(keys.get(f"members.{key}") for key in ("megabits", "dropout", "cut_every")):
            for own in nodes.values():
                own["proxy"] = f"http://127.0.0.1:{free_port()}"
        (self._write_peers if self._gossip else self._write_members)(job, nodes)

    def _material(self, name: str, keys: dict[str, Any]) -> dict[str, Any]:
        """The keys that give a member its environments, or else its rows, which are written too."""
        setup = self._setup
        if known := setup.sampler.environments:
            named = dict(zip(map(id, known), setup.scenario.agent.environments, strict=True))
            own = samplers(setup.scenario, setup.datasets.hostile, setup.sampler)[name].environments
            agent = {key: value for key, value in keys.items() if key.startswith("agent.")}
            return agent | {"agent.environments": [named[id(each)] for each in own]}
        corpus, place = setup.corpus, self.members.index(name)
        splits = {
            "train": setup.datasets.rows[name],
            "validation": setup.datasets.validation.get(name),
            "test": corpus.tests.get(name)
            or corpus.test[place :: len(self.members)]
            or corpus.test,
            "unanswered": corpus.traffic(name),
        }
        for split, rows in splits.items():
            if rows:
                _write_rows(self.folder / name / f"{split}.jsonl", rows)
        return {f"data.{split}": f"{split}.jsonl" for split, rows in splits.items() if rows}

    def _write_members(self, job: dict[str, Any], nodes: dict[str, dict[str, Any]]) -> None:
        host, address = self.folder / COORDINATOR, f"127.0.0.1:{free_port()}"
        certificates.issue(host / "tls", ["127.0.0.1"], days=365)
        server = {"server.listen": address, "server.roster": "../roster.json"}
        if self._setup.rule.needs_reference:
            _write_rows(host / "root.jsonl", self._setup.datasets.root)
            server["server.root"] = "root.jsonl"
        write_toml(host / "federation.toml", job | server)
        own = {
            "coordinator": address,
            "authority": f"../{COORDINATOR}/tls/{certificates.AUTHORITY}",
        }
        for name, node in nodes.items():
            write_toml(self.folder / name / "member.toml", node | own)

    def _write_peers(self, job: dict[str, Any], nodes: dict[str, dict[str, Any]]) -> None:
        write_toml(self.folder / "federation.toml", job | {"gossip.run": "rehearsal"})
        addresses = {name: f"127.0.0.1:{free_port()}" for name in self.members}
        for name, address in addresses.items():
            own = {"job": "../federation.toml", "listen": address, "peers": addresses}
            write_toml(self.folder / name / "peer.toml", nodes[name] | own)


def _write_rows(path: Path, rows: Sequence[Sample]) -> None:
    files.write_bytes(path, "".join(f"{row.to_json()}\n" for row in rows).encode())
