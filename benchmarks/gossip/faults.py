"""Five real peers: a flood of strangers, a ``kill -9``, and a network that splits and heals."""

import asyncio
import secrets
import socket
import threading
import time
from collections.abc import Sequence
from contextlib import ExitStack, closing, suppress
from pathlib import Path
from tempfile import TemporaryDirectory

import tomli_w
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from benchmarks.common.measuring import publish, table
from benchmarks.deployment.kills import Processes
from fedrobust.federation.replay import replay_problems
from fedrobust.identity.keyring import link_key, read_card
from fedrobust.ledger.history import History
from fedrobust.ledger.verification import problems
from fedrobust.runtimes.gossip.messages import Status
from fedrobust.runtimes.gossip.transport import codec, network, tls
from fedrobust.runtimes.sockets import split_address
from fedrobust.settings import read_toml
from fedrobust.simulation.rehearsal.cluster import LocalCluster
from fedrobust.simulation.scenario.settings import load_scenario
from fedrobust.testing import tiny_model

JOB = {
    "schedule.mode": "gossip",
    "members.count": 5,
    "train.steps": 1,
    "data.test_rows": 10,
    "gossip.retry": 0.5,
    "defence.review": False,
}

METHOD = """\
Five `fedrobust peer` processes train the tiny model over mutual TLS, and the last only dials
out. Strangers, each with a new key, call the first while it trains; every other one forges its
certificate's issuer. Then the second is killed and started again. Then the network is cut
between two peers and three, by closing the relays through which they connect, and healed."""


class Relay:
    """Passes TCP on to ``target``, unless it is cut."""

    def __init__(self, target: str) -> None:
        self._target = split_address(target)
        self._server = socket.create_server(("127.0.0.1", 0))
        self.address = f"127.0.0.1:{self._server.getsockname()[1]}"
        self._sockets: list[socket.socket] = []
        self._is_cut = False
        threading.Thread(target=self._accept, daemon=True).start()

    def cut(self) -> None:
        """Break every connection, and refuse new ones until ``heal``."""
        self._is_cut = True
        while self._sockets:
            with closing(self._sockets.pop()) as end, suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)

    def heal(self) -> None:
        self._is_cut = False

    def close(self) -> None:
        self._sockets.append(self._server)
        self.cut()

    def _accept(self) -> None:
        with suppress(OSError):  # which ``close`` causes
            while True:
                caller, _ = self._server.accept()
                if self._is_cut:
                    caller.close()
                    continue
                try:
                    target = socket.create_connection(self._target)
                except OSError:
                    caller.close()
                    continue
                self._sockets += [caller, target]
                for ends in ((caller, target), (target, caller)):
                    threading.Thread(target=self._pump, args=ends, daemon=True).start()

    def _pump(self, source: socket.socket, sink: socket.socket) -> None:
        with suppress(OSError):
            data = source.recv(1 << 16)
            while data:
                sink.sendall(data)
                data = source.recv(1 << 16)
        with suppress(OSError):
            sink.shutdown(socket.SHUT_RDWR)


def insert_relays(cluster: LocalCluster, first_side: Sequence[str]) -> list[Relay]:
    """Route the links between the peers of ``first_side`` and the rest through relays.

    This also makes the last peer one that only dials out.
    """
    relays = []
    last = cluster.members[-1]
    for name in cluster.members:
        path = cluster.folder / name / "peer.toml"
        settings = read_toml(path)
        del settings["peers"][last]
        if name == last:
            del settings["listen"]
        for other, address in settings["peers"].items():
            if (other in first_side) != (name in first_side):
                relay = Relay(address)
                relays.append(relay)
                settings["peers"][other] = relay.address
        path.write_text(tomli_w.dumps(settings))
    return relays


async def knock(address: str, roots: bytes, identity: tuple[bytes, bytes], run: str) -> bool:
    """Whether the holder of ``identity`` is let in."""
    async with network.channel(address, roots, identity) as channel:
        call = channel.stream_stream(f"/{network.SERVICE}/{network.METHOD}")(timeout=60)
        with suppress(network.grpc.RpcError, asyncio.InvalidStateError):
            await call.write(next(codec.chunks(run, Status())))
        return "node" in dict(await call.initial_metadata())


def forge_identity(
    key: ec.EllipticCurvePrivateKey, insider: ec.EllipticCurvePublicKey
) -> tuple[bytes, bytes]:
    """Return a stranger's private key, and a certificate that claims ``insider`` as its issuer."""
    private_key, honest_pem = tls.identity(key)
    honest = x509.load_pem_x509_certificate(honest_pem)
    root = x509.load_pem_x509_certificate(tls.roots([insider]))
    builder = x509.CertificateBuilder(
        issuer_name=root.subject,
        subject_name=honest.subject,
        public_key=key.public_key(),
        serial_number=1,
        not_valid_before=honest.not_valid_before_utc,
        not_valid_after=honest.not_valid_after_utc,
    )
    return private_key, builder.sign(key, hashes.SHA256()).public_bytes(serialization.Encoding.PEM)


async def flood(cluster: LocalCluster, name: str, strangers: int) -> int:
    """Have strangers call the peer ``name``, and return how many of them were let in."""
    address = read_toml(cluster.folder / name / "peer.toml")["listen"]
    insider = link_key(read_card(cluster.folder / name / "keys").nodes[0])
    roots = tls.roots([insider])
    slots = asyncio.Semaphore(50)

    async def call_as_stranger(number: int) -> bool:
        async with slots:
            key = ec.generate_private_key(ec.SECP384R1())
            identity = forge_identity(key, insider) if number % 2 else tls.identity(key)
            return await knock(address, roots, identity, secrets.token_hex(16))

    calls = [call_as_stranger(number) for number in range(strangers)]
    return sum(await asyncio.gather(*calls))


def resident_mb(pid: int) -> float:
    lines = Path(f"/proc/{pid}/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith("VmRSS")) / 1024


def torment(cluster: LocalCluster, strangers: int) -> dict[str, float]:
    """Run the peers through a flood, a kill and a split, and return the table's figures.

    The run must have enough steps to outlast the faults.
    """
    names = cluster.members
    first, victim = names[:2]
    with ExitStack() as stack:
        relays = insert_relays(cluster, first_side=[first, victim])
        for relay in relays:
            stack.callback(relay.close)
        processes = stack.enter_context(Processes(cluster))

        def latest_step(name: str) -> int:
            return max(entry["step"] for entry in processes.events(name, "merged"))

        for name in names:
            processes.start(name)
        for name in names:
            processes.await_count(name, "merged", 2)

        # Flood the first peer.
        mb_before = resident_mb(processes.running[first].pid)
        step_before_flood = latest_step(first)
        admitted = asyncio.run(flood(cluster, first, strangers))
        processes.await_next(first, "merged")  # raises, with its log, if it has ended
        mb_after = resident_mb(processes.running[first].pid)
        steps_during_flood = latest_step(first) - step_before_flood

        # Kill the second peer.
        heads_before_kill = History.read(cluster.folder / victim / "run").heads
        processes.kill_and_restart(victim)
        processes.await_next(first, "merged")

        # Split the network, and heal it.
        for relay in relays:
            relay.cut()
        processes.await_count(victim, "ready", 2)
        step_at_split = max(map(latest_step, names))
        time.sleep(3)
        steps_while_split = max(map(latest_step, names)) - step_at_split
        for relay in relays:
            relay.heal()
        failures = processes.count_failures()

    ledgers = {name: History.read(cluster.folder / name / "run") for name in names}
    all_problems = []
    adapters = set()
    for name, ledger in ledgers.items():
        all_problems += [*problems(ledger, pruned=False), *replay_problems(ledger)]
        adapters.add((cluster.folder / name / "run/adapter/adapter_model.safetensors").read_bytes())
    return {
        "Strangers": strangers,
        "Strangers let in": admitted,
        "Steps trained during the flood": steps_during_flood,
        "The flooded peer's memory before, MB": mb_before,
        "After": mb_after,
        "Steps left when the network split": ledgers[first].start.rounds - step_at_split,
        "Steps trained while it was split": steps_while_split,
        "Records lost in the kill": len(set(heads_before_kill) - set(ledgers[victim].heads)),
        "Evictions": sum(len(ledger.evictions()) for ledger in ledgers.values()),
        "Processes that did not finish": failures,
        "Different adapters at the end": len(adapters),
        "Problems found by `verify --replay`": len(all_problems),
    }


def main(folder: Path) -> None:
    keys = JOB | {"model.name": tiny_model(folder / "model"), "rounds": 100}
    figures = torment(LocalCluster(load_scenario(keys), folder / "stage"), strangers=1000)
    publish("gossip-faults", "Real peers under faults", METHOD, table(["", ""], figures.items()))


if __name__ == "__main__":
    with TemporaryDirectory() as scratch:
        main(Path(scratch))
