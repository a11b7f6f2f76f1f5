"""Five real peers: a flood of strangers, a ``kill -9``, and a network that splits and heals."""

import asyncio
import secrets
import socket
import threading
import time
from contextlib import ExitStack, closing, suppress
from pathlib import Path
from tempfile import TemporaryDirectory

import tomli_w
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from benchmarks.common.measuring import publish, table
from benchmarks.deployment.kills import PATIENCE_SECONDS, Processes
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

JOB = {"schedule.mode": "gossip", "members.count": 5, "train.steps": 1, "data.test_rows": 10}
JOB |= {"gossip.retry": 0.5, "defence.review": False}

METHOD = """\
Five `fedrobust peer` processes train the tiny model over mutual TLS, and the last only dials
out. Strangers, each with a new key, call the first while it trains; every other one forges its
certificate's issuer. Then the second is killed and started again. Then the network is cut
between two peers and three, by closing the relays through which they connect, and healed."""


class Relay:
    """Passes TCP on to ``target``, unless it is cut."""

    def __init__(self, target: str) -> None:
        self._target, self._server = split_address(target), socket.create_server(("127.0.0.1", 0))
        self.address = f"127.0.0.1:{self._server.getsockname()[1]}"
        self._open: list[socket.socket] = []
        self._cut = False
        threading.Thread(target=self._accept, daemon=True).start()

    def cut(self, cut: bool) -> None:
        self._cut = cut
        while cut and self._open:
            with closing(self._open.pop()) as end, suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        self._open.append(self._server)
        self.cut(True)

    def _accept(self) -> None:
        with suppress(OSError):
            while near := self._server.accept()[0]:
                try:
                    if self._cut:
                        raise ConnectionRefusedError
                    far = socket.create_connection(self._target)
                except OSError:
                    near.close()
                    continue
                self._open += [near, far]
                for ends in ((near, far), (far, near)):
                    threading.Thread(target=self._pump, args=ends, daemon=True).start()

    def _pump(self, source: socket.socket, sink: socket.socket) -> None:
        with suppress(OSError):
            while data := source.recv(1 << 16):
                sink.sendall(data)
        with suppress(OSError):
            sink.shutdown(socket.SHUT_RDWR)


def relayed(cluster: LocalCluster, near: int) -> list[Relay]:
    """Route the links between the first ``near`` peers and the rest through relays."""
    relays, last = [], cluster.members[-1]
    for place, name in enumerate(cluster.members):
        settings = read_toml(path := cluster.folder / name / "peer.toml")
        del settings["peers"][last]
        settings = {key: v for key, v in settings.items() if (key, name) != ("listen", last)}
        for other, address in settings["peers"].items():
            if (cluster.members.index(other) < near) != (place < near):
                relays.append(Relay(address))
                settings["peers"][other] = relays[-1].address
        path.write_text(tomli_w.dumps(settings))
    return relays


async def knock(address: str, roots: bytes, identity: tuple[bytes, bytes], run: str) -> bool:
    """Whether the holder of ``identity`` is let in."""
    async with network.channel(address, roots, identity) as channel:
        call = channel.stream_stream(f"/{network.SERVICE}/{network.METHOD}")(timeout=60)
        with suppress(network.grpc.RpcError, asyncio.InvalidStateError):
            await call.write(next(codec.chunks(run, Status())))
        return "node" in dict(await call.initial_metadata())


def forged(
    key: ec.EllipticCurvePrivateKey, insider: ec.EllipticCurvePublicKey
) -> tuple[bytes, bytes]:
    """A stranger's certificate that claims to be issued by ``insider``."""
    private, honest = tls.identity(key)
    own, root = map(x509.load_pem_x509_certificate, (honest, tls.roots([insider])))
    dates = own.not_valid_before_utc, own.not_valid_after_utc
    builder = x509.CertificateBuilder(root.subject, own.subject, key.public_key(), 1, *dates)
    return private, builder.sign(key, hashes.SHA256()).public_bytes(serialization.Encoding.PEM)


async def flood(cluster: LocalCluster, name: str, strangers: int) -> int:
    """How many of them were let in."""
    address = read_toml(cluster.folder / name / "peer.toml")["listen"]
    insider = link_key(read_card(cluster.folder / name / "keys").nodes[0])
    roots, slots = tls.roots([insider]), asyncio.Semaphore(50)

    async def stranger(number: int) -> bool:
        async with slots:
            key = ec.generate_private_key(ec.SECP384R1())
            identity = forged(key, insider) if number % 2 else tls.identity(key)
            return await knock(address, roots, identity, secrets.token_hex(16))

    return sum(await asyncio.gather(*map(stranger, range(strangers))))


def megabytes(pid: int) -> float:
    lines = Path(f"/proc/{pid}/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith("VmRSS")) / 1024


def torment(cluster: LocalCluster, strangers: int) -> dict[str, float]:
    """The run's figures. It must have enough steps to outlast the faults."""
    first, victim, *_ = names = cluster.members
    with ExitStack() as stack:
        relays = [stack.enter_context(closing(relay)) for relay in relayed(cluster, near=2)]
        processes = stack.enter_context(Processes(cluster))

        def steps(name: str) -> int:
            return max(entry["step"] for entry in processes.events(name, "merged"))

        for name in names:
            processes.start(name)
        for name in names:
            processes.await_count(name, "merged", 2)
        before, step = megabytes(processes.running[first].pid), steps(first)
        admitted = asyncio.run(flood(cluster, first, strangers))
        processes.await_next(first, "merged")  # raises, with its log, if it has ended
        after, during = megabytes(processes.running[first].pid), steps(first) - step

        stored = History.read(cluster.folder / victim / "run").heads
        processes.kill_and_restart(victim)
        processes.await_next(first, "merged")
        for relay in relays:
            relay.cut(True)
        processes.await_count(victim, "ready", 2)
        step = max(map(steps, names))
        time.sleep(3)
        apart = max(map(steps, names)) - step
        for relay in relays:
            relay.cut(False)
        codes = [process.wait(PATIENCE_SECONDS) for process in processes.running.values()]
    ledgers = {name: History.read(cluster.folder / name / "run") for name in names}
    found = [p for h in ledgers.values() for p in (*problems(h, pruned=False), *replay_problems(h))]
    adapters = {
        (cluster.folder / n / "run/adapter/adapter_model.safetensors").read_bytes() for n in names
    }
    return {
        "Strangers": strangers,
        "Strangers let in": admitted,
        "Steps trained during the flood": during,
        "The flooded peer's memory before, MB": before,
        "After": after,
        "Steps left when the network split": ledgers[first].start.rounds - step,
        "Steps trained while it was split": apart,
        "Records lost in the kill": len({*stored} - {*ledgers[victim].heads}),
        "Evictions": sum(len(each.evictions()) for each in ledgers.values()),
        "Processes that did not finish": sum(map(bool, codes)),
        "Different adapters at the end": len(adapters),
        "Problems found by `verify --replay`": len(found),
    }


def main(folder: Path) -> None:
    keys = JOB | {"model.name": tiny_model(folder / "model"), "rounds": 100}
    figures = torment(LocalCluster(load_scenario(keys), folder / "stage"), 1000)
    publish("gossip-faults", "Real peers under faults", METHOD, table(["", ""], figures.items()))


if __name__ == "__main__":
    with TemporaryDirectory() as scratch:
        main(Path(scratch))
