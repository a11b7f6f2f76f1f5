"""``LocalCluster``: run a scenario as real processes on loopback.

Making a ``LocalCluster`` writes each party's files, unless they are there already. Its ``perform``
then runs the processes until the run ends.
"""

import os
import re
import subprocess
import sys
import time
from collections.abc import Mapping
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit
from urllib.request import getproxies

from fedrobust.attacks.network import OnGossip
from fedrobust.errors import FedrobustError, InputError, quote
from fedrobust.identity.roster import NAME_PATTERN
from fedrobust.ledger.history import History
from fedrobust.ledger.resuming import require_same_settings
from fedrobust.ledger.store import DATABASE
from fedrobust.ledger.verification import ADAPTER
from fedrobust.member.methods import method_for, require_suitable
from fedrobust.runtimes.node.settings import PeerFile, load_node_file
from fedrobust.settings import read_toml, to_dotted_keys, write_toml
from fedrobust.simulation.network.clock import drops_out
from fedrobust.simulation.rehearsal.folders import (
    COORDINATOR,
    MAX_AWAY_SECONDS,
    SECOND_SERVER,
    write_party_folders,
)
from fedrobust.simulation.rehearsal.links import ShapedLinks
from fedrobust.simulation.scenario.identity import default_settings
from fedrobust.simulation.scenario.settings import Scenario
from fedrobust.simulation.scenario.setup import Setup, prepare

DEMO = {"attack.name": "sign_flip", "members.count": 4, "rounds": 4}
"""The scenario that is rehearsed when none is given."""
SCENARIO = "scenario.toml"
"""The file in which a rehearsal keeps its settings, for the attackers and for resuming."""
MAX_MEMBERS = 32
"""Each member is a process that holds the whole model."""

_POLL_SECONDS = 0.2


class LocalCluster:
    """The files and processes of a coordinator and its members, or of gossiping peers.

    Attributes:
        folder: Holds a folder for each party, named after it.
        host: The party whose log and run are shown: the coordinator, or the first honest peer.
        run: The host's run folder.
        members: The names of all the members, attackers included.
    """

    def __init__(self, scenario: Scenario, folder: Path) -> None:
        scenario_file = folder / SCENARIO
        stored = (
            to_dotted_keys(read_toml(scenario_file), Scenario) if scenario_file.exists() else {}
        )
        setup = prepare(scenario, recorded=stored)
        _require_rehearsable(scenario, setup)

        self._setup = setup
        self._is_gossip = scenario.schedule.mode == "gossip"
        self.folder = folder.absolute()
        self.host = setup.datasets.honest[0] if self._is_gossip else COORDINATOR
        self.run = folder / self.host / "run"
        self.members = list(setup.datasets.rows)
        self.attackers = list(setup.datasets.poisoned)

        settings = _full_settings(scenario, setup)
        if stored:
            require_same_settings(stored, settings, default_settings(), folder)
        elif folder.is_dir() and any(folder.iterdir()):
            raise InputError(f"{folder} is not empty, and holds no rehearsal. Name another folder.")
        else:
            write_party_folders(setup, settings, self.folder)
            write_toml(scenario_file, settings)

    def run_to_end(self) -> None:
        """Start every party, and wait for the run's end. Raises an error if any party fails."""
        with ExitStack() as stack:
            links = stack.enter_context(closing(self.links()))
            dropouts = _Dropouts(self._setup.scenario, self.run, links)
            processes = self._start_processes(stack)
            while any(processes[name].poll() != 0 for name in self._awaited_parties()):
                self._require_no_failure(processes)
                dropouts.update()
                time.sleep(_POLL_SECONDS)

    def command(self, name: str) -> list[str]:
        """The command line of the coordinator, a member or the second server."""
        home = self.folder / name
        if name in self.attackers:
            arguments = ["fedrobust.simulation.rehearsal.attacker", self.folder / SCENARIO, home]
        elif name == COORDINATOR:
            arguments = ["fedrobust", "serve", home / "federation.toml", "--out", home / "run"]
        elif name not in self.members:
            arguments = ["fedrobust", "join", home]
        elif self._is_gossip:
            arguments = ["fedrobust", "peer", home / "peer.toml", "--out", home / "run"]
        else:
            arguments = ["fedrobust", "join", home / "member.toml", "--out", home / "state"]
        return [sys.executable, "-m", *map(str, arguments)]

    def environment(self, threads: int) -> dict[str, str]:
        """The processes' environment variables.

        They must bypass a company's proxy to reach loopback, but not the proxies of ``links``.
        """
        already_bypassed = getproxies().get("no")
        bypassed = f"{already_bypassed},127.0.0.1" if already_bypassed else "127.0.0.1"
        proxy_variables = {"no_proxy": bypassed, "no_grpc_proxy": ""}
        return {"OMP_NUM_THREADS": str(threads)} | os.environ | proxy_variables

    def links(self) -> ShapedLinks:
        """Start the proxies that the members' files name."""
        proxies = {}
        targets = {}
        for name in self.members:
            settings = load_node_file(self.folder / name)
            if settings.proxy:
                proxies[name] = urlsplit(settings.proxy).netloc
            if isinstance(settings, PeerFile):
                targets[str(settings.listen)] = name
            else:
                targets[str(settings.coordinator)] = COORDINATOR
        members = self._setup.scenario.members
        return ShapedLinks(proxies, targets, members.megabits, members.cut_every)

    def _start_processes(self, stack: ExitStack) -> dict[str, subprocess.Popen[bytes]]:
        """Start every party. The host logs to this terminal, and the others to their folders.

        When ``stack`` closes, all the processes are told to stop, and then waited for.
        """
        threads = max(1, (os.cpu_count() or 1) // len(self.members))
        environment = self.environment(threads)
        processes = {}
        parties = [self.host, *self.members]
        if self._setup.scenario.privacy.hide_updates:
            parties.append(SECOND_SERVER)
        for name in dict.fromkeys(parties):
            log = stack.enter_context((self.folder / name / "log.txt").open("ab"))
            stderr = None if name == self.host else log
            processes[name] = subprocess.Popen(
                self.command(name), stdout=log, stderr=stderr, env=environment
            )
            stack.callback(processes[name].wait)
        for process in processes.values():
            stack.callback(process.terminate)
        return processes

    def _require_no_failure(self, processes: Mapping[str, subprocess.Popen[bytes]]) -> None:
        for name, process in processes.items():
            if process.poll() not in (None, 0):
                where = "above" if name == self.host else f"in {self.folder / name / 'log.txt'}"
                raise FedrobustError(f"{name} stopped, and its error is {where}.")

    def _awaited_parties(self) -> list[str]:
        """The parties that must end before the rehearsal does.

        With a coordinator, a member that has the shared adapter is still choosing its personal one.
        A member that lacks it when the coordinator ends is too late, and is not waited for.
        """
        honest = self._setup.datasets.honest
        if self._is_gossip:
            return honest
        at_home = [name for name in honest if (self.folder / name / "state" / ADAPTER).exists()]
        return [COORDINATOR, *at_home]


class _Dropouts:
    """Watches the host's ledger. At each new version, members that drop out lose their links."""

    def __init__(self, scenario: Scenario, run_folder: Path, links: ShapedLinks) -> None:
        self._scenario = scenario
        self._run_folder = run_folder
        self._links = links
        self._last_modified = 0
        self._last_version = -1

    def update(self) -> None:
        scenario = self._scenario
        database = self._run_folder / DATABASE
        if not scenario.members.dropout or not database.exists():
            return
        modified = database.stat().st_mtime_ns
        if modified == self._last_modified:
            return
        self._last_modified = modified

        history = History.find(self._run_folder)
        if history is None or len(history.rounds) == self._last_version:
            return
        version = len(history.rounds)
        self._last_version = version
        if version < scenario.rounds:
            for name in self._links.links:
                if drops_out(scenario, name, version):
                    self._links.drop(name, min(scenario.schedule.deadline, MAX_AWAY_SECONDS))


def _require_rehearsable(scenario: Scenario, setup: Setup) -> None:
    """Refuse a scenario that only a simulation can run."""
    if scenario.defence.spot_check:
        raise InputError(
            "A rehearsal's members are real nodes, whose answers a person checks. Leave out "
            "defence.spot_check, and run `fedrobust spot-check` on a member's folder."
        )
    if scenario.members.sampled or scenario.members.ranks:
        raise InputError("members.sampled and members.ranks run only in `fedrobust simulate`.")
    name = scenario.train.method
    if name:
        method = method_for(name, from_files=False)
        require_suitable(name, method, scenario.lora, flat=setup.rule.flat, can_reply=False)
    if setup.scenario.members.count > MAX_MEMBERS:
        raise InputError(f"A rehearsal has at most {MAX_MEMBERS} members. Lower members.count.")
    if isinstance(setup.attack, OnGossip):
        raise InputError(f"{scenario.attack.name} runs only in `fedrobust simulate`.")
    for name in setup.datasets.rows:
        if not re.fullmatch(NAME_PATTERN, name):
            raise InputError(f"{quote(name)} cannot be a name in a roster. Set members.names.")


def _full_settings(scenario: Scenario, setup: Setup) -> dict[str, Any]:
    """The scenario by dotted key, with its plan and its members filled in, as TOML can hold it."""
    members = setup.scenario.members
    suited = scenario.model_copy(update={"agent": setup.scenario.agent})
    settings = to_dotted_keys(suited.model_dump(), Scenario) | setup.planned
    settings |= {"members.count": members.count, "members.names": members.names}
    settings["schedule.transport"] = setup.scenario.schedule.transport  # a stored one keeps its own
    return {key: value for key, value in settings.items() if value is not None}
