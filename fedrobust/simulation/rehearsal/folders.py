"""Write a rehearsal's folders. Each holds what that party would have in a real deployment.

    roster.json         signed by every member
    coordinator/        keys/, tls/ and federation.toml
    second-server/      keys/ and second-server.toml, if updates are hidden
    member-1/           keys/, member.toml and its rows

With gossip there is no coordinator. ``federation.toml`` is beside the roster, and each member
has a ``peer.toml``.
"""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from fedrobust import files
from fedrobust.attacks.simple import Stall
from fedrobust.data.samples import Sample
from fedrobust.flower.superlink import free_port
from fedrobust.identity import amendments, certificates, keyring
from fedrobust.runtimes.job import Job
from fedrobust.runtimes.node.settings import SECOND_SERVER_FILE
from fedrobust.settings import fields, write_toml
from fedrobust.simulation.scenario.agent_tasks import member_samplers
from fedrobust.simulation.scenario.setup import Setup
from fedrobust.training.settings import RecordPrivacy, Weights

COORDINATOR = "coordinator"
SECOND_SERVER = "second-server"

Keys = dict[str, Any]
"""Settings by dotted key."""

MAX_AWAY_SECONDS = 60.0
"""A rehearsal runs in real time, so it waits no longer than this for a member that drops out or
stalls. It is long enough for the coordinator to count a node as away."""

_ROSTER = "roster.json"
_KEYS_OF_EVERY_NODE = (
    "model.name",
    "model.revision",
    *(f"model.{key}" for key in Weights.model_fields),
    "evaluation.metric",
    "defence.distil",
)
_KEYS_THAT_NEED_A_PROXY = ("members.megabits", "members.dropout", "members.cut_every")


def write_party_folders(setup: Setup, settings: Keys, folder: Path) -> None:
    """Write every party's files into ``folder``. ``settings`` is the scenario with its plan."""
    names = list(setup.datasets.rows)
    is_gossip = setup.scenario.schedule.mode == "gossip"
    hides_updates = setup.scenario.privacy.hide_updates
    _write_keys_and_roster(
        folder, names, has_coordinator=not is_gossip, has_second_server=hides_updates
    )

    job = _select(settings, [key for key, _ in fields(Job)])
    if setup.scenario.defence.score_every:
        job["defence.score_every"] = setup.scenario.defence.score_every
    if setup.scenario.schedule.follows_pace:
        del job["schedule.deadline"]
    if isinstance(setup.attack, Stall):
        job["schedule.deadline"] = min(setup.scenario.schedule.deadline, MAX_AWAY_SECONDS)

    nodes = {}
    for name in names:
        if setup.sampler.environments:
            data_keys = _environment_keys(setup, settings, name)
        else:
            data_keys = _write_member_rows(setup, folder, name)
        nodes[name] = _node_keys(setup, settings, name, data_keys)

    if is_gossip:
        _write_peer_files(folder, job, nodes)
    else:
        _write_server_and_member_files(setup, folder, job, nodes)


def _write_keys_and_roster(
    folder: Path, names: Sequence[str], *, has_coordinator: bool, has_second_server: bool
) -> None:
    coordinator_keys = None
    if has_coordinator:
        coordinator_keys = folder / COORDINATOR / "keys"
        keyring.initialise(coordinator_keys, COORDINATOR, nodes=0)
    second_keys = None
    if has_second_server:
        second_keys = folder / SECOND_SERVER / "keys"
        keyring.initialise(second_keys, SECOND_SERVER, nodes=1)
    for name in names:
        keyring.initialise(folder / name / "keys", name, 1)

    member_keys = [folder / name / "keys" for name in names]
    amendments.propose(folder / _ROSTER, coordinator_keys, member_keys, second_keys)
    for keys_folder in member_keys:
        amendments.sign(folder / _ROSTER, keys_folder)


def _node_keys(setup: Setup, settings: Keys, name: str, data_keys: Keys) -> Keys:
    """The keys of a member's file, apart from the addresses that it dials."""
    scenario = setup.scenario
    is_attacker = name in setup.datasets.poisoned
    node = _select(settings, _KEYS_OF_EVERY_NODE)
    node["roster"] = f"../{_ROSTER}"
    node["policy.share_signatures"] = settings["defence.signatures"]
    node |= data_keys

    if is_attacker or settings.get("defence.keep_best") is False:
        node["defence.keep_best"] = False
    if is_attacker:
        node["defence.distil"] = False
    node["data.screen"] = not is_attacker and scenario.screens(name)
    if scenario.shares_updates(name):
        node["policy.share_updates"] = True
    if not is_attacker and scenario.privacy.covers(name):
        node |= _select(settings, [f"privacy.{key}" for key in RecordPrivacy.model_fields])
    if any(settings.get(key) for key in _KEYS_THAT_NEED_A_PROXY):
        node["proxy"] = f"http://{_free_address()}"
    return node


def _environment_keys(setup: Setup, settings: Keys, name: str) -> Keys:
    """The ``[agent]`` keys of a member, which name only the environments that it is dealt."""
    environment_ids = [id(environment) for environment in setup.sampler.environments]
    names_by_id = dict(zip(environment_ids, setup.scenario.agent.environments, strict=True))
    samplers = member_samplers(setup.scenario, setup.datasets.all_attackers, setup.sampler)
    dealt = [names_by_id[id(environment)] for environment in samplers[name].environments]
    agent_keys = {key: value for key, value in settings.items() if key.startswith("agent.")}
    return agent_keys | {"agent.environments": dealt}


def _write_member_rows(setup: Setup, folder: Path, name: str) -> Keys:
    """Write a member's data files. Returns the ``[data]`` keys that name them."""
    corpus, datasets = setup.corpus, setup.datasets
    names = list(datasets.rows)
    share_of_test = corpus.test[names.index(name) :: len(names)]
    splits = {
        "train": datasets.rows[name],
        "validation": datasets.validation.get(name),
        "test": corpus.tests.get(name) or share_of_test or corpus.test,
        "unanswered": corpus.traffic(name),
    }
    data_keys = {}
    for split, rows in splits.items():
        if rows:
            _write_rows(folder / name / f"{split}.jsonl", rows)
            data_keys[f"data.{split}"] = f"{split}.jsonl"
    return data_keys


def _write_server_and_member_files(
    setup: Setup, folder: Path, job: Keys, nodes: Mapping[str, Keys]
) -> None:
    server_folder = folder / COORDINATOR
    address = _free_address()
    certificates.issue(server_folder / "tls", ["127.0.0.1"], days=365)
    server = {"server.listen": address, "server.roster": f"../{_ROSTER}"}
    if setup.rule.needs_reference:
        _write_rows(server_folder / "root.jsonl", setup.datasets.root)
        server["server.root"] = "root.jsonl"
    write_toml(server_folder / "federation.toml", job | server)

    connection = {
        "coordinator": address,
        "authority": f"../{COORDINATOR}/tls/{certificates.AUTHORITY}",
    }
    for name, node in nodes.items():
        write_toml(folder / name / "member.toml", node | connection)
    if setup.scenario.privacy.hide_updates:
        second_file = folder / SECOND_SERVER / SECOND_SERVER_FILE
        write_toml(second_file, connection | {"roster": f"../{_ROSTER}"})


def _write_peer_files(folder: Path, job: Keys, nodes: Mapping[str, Keys]) -> None:
    write_toml(folder / "federation.toml", job | {"gossip.run": "rehearsal"})
    addresses = {name: _free_address() for name in nodes}
    for name, node in nodes.items():
        connection = {"job": "../federation.toml", "listen": addresses[name], "peers": addresses}
        write_toml(folder / name / "peer.toml", node | connection)


def _select(settings: Keys, keys: Sequence[str]) -> Keys:
    return {key: settings[key] for key in keys if key in settings}


def _free_address() -> str:
    return f"127.0.0.1:{free_port()}"


def _write_rows(path: Path, rows: Sequence[Sample]) -> None:
    files.write_bytes(path, "".join(f"{row.to_json()}\n" for row in rows).encode())
