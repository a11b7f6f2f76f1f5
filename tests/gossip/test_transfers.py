import asyncio
import random
from contextlib import asynccontextmanager, closing

import pytest

from fedrobust.flower.superlink import free_port
from fedrobust.identity.signing import digest
from fedrobust.runtimes.gossip.messages import Blob, Fetch, Offer, Piece, Update
from fedrobust.runtimes.gossip.transport import codec, network
from fedrobust.simulation.rehearsal.links import ShapedLinks
from tests.gossip.bench import Bench, signed
from tests.gossip.test_sockets import Port, until

DATA = random.Random(0).randbytes(24 * codec.CHUNK_BYTES + 5)
NAME, UPDATE = digest(DATA), Update(signed("b", "", 1, DATA))
WHOLE = Update(UPDATE.envelope, DATA)


@asynccontextmanager
async def dialling(port, server, name, proxy=None):
    port.store(name).put(NAME, DATA)
    own = await port.network(name, "abc", proxy)
    task = asyncio.create_task(own.dial("a", port.address))
    await until(lambda: own.links and name in {link.name for link in server.links})
    try:
        yield own
    finally:
        task.cancel()
        await asyncio.gather(task, return_exceptions=True)


def arrived(port, name):
    return sum(path.stat().st_size for path in port.folder.glob(f"a/incoming/{name}/*"))


@pytest.fixture
def port(tmp_path, monkeypatch):
    monkeypatch.setattr(network, "_PAUSE_SECONDS", 0.05)
    monkeypatch.setenv("no_grpc_proxy", "")
    return Port(tmp_path, len(DATA))


@pytest.fixture
def shaped(port):
    address = f"127.0.0.1:{free_port()}"
    with closing(ShapedLinks({"b": address}, {port.address: "a"}, megabits=32)) as links:
        yield links, f"http://{address}"


def test_a_download_outlasts_a_cut_and_a_restart_and_takes_its_bytes_once(port, shaped):
    links, proxy = shaped

    async def play():
        async with port.serving() as server, dialling(port, server, "b", proxy) as sender:
            sender.send("a", UPDATE)
            await until(lambda: arrived(port, "b") > len(DATA) / 4)
            links.drop("b", 0.2)
            await until(lambda: links.links["b"].cuts and arrived(port, "b") > len(DATA) / 2)
            await port.fetchers["a"].close()
        assert port.received.empty()
        async with port.serving() as server, dialling(port, server, "b", proxy) as sender:
            sender.send("a", UPDATE)
            assert await port.received.get() == ("a", "b", WHOLE)

    asyncio.run(play())
    assert len(DATA) < links.links["b"].up.carried < 1.4 * len(DATA)


def test_an_adapter_that_two_offer_comes_from_one_and_a_stored_one_from_none(port, shaped):
    links, proxy = shaped

    async def play():
        async with port.serving() as server:
            await server.trust(port.version("abc"), [])
            async with (
                dialling(port, server, "b", proxy) as author,
                dialling(port, server, "c") as relay,
            ):
                author.send("a", UPDATE)
                await until(lambda: arrived(port, "b"))
                relay.send("a", Blob(NAME))
                assert await port.received.get() == ("a", "b", WHOLE)
                assert await port.received.get() == ("a", "c", Blob(NAME, DATA))
                assert port.fetchers["c"].last_served < 0

    asyncio.run(play())
    assert links.links["b"].up.carried < 1.1 * len(DATA)


def test_nothing_past_the_end_is_asked_for_since_its_answer_means_that_the_data_is_gone(port):
    async def play():
        async with port.serving() as server, dialling(port, server, "b") as sender:
            piece = port.fetchers["b"].piece
            port.fetchers["b"].piece = lambda wanted: asked.append(wanted) or piece(wanted)
            sender.send("a", UPDATE)
            await port.received.get()

    asked = []
    asyncio.run(play())
    assert max(each.offset + each.length for each in asked) == len(DATA)


def test_a_relay_that_stalls_or_lies_does_not_keep_an_update_back(port):
    async def play():
        async with port.serving() as server:
            await server.trust(port.version("abc"), [])
            async with dialling(port, server, "b") as author, dialling(port, server, "c") as relay:
                port.store("c").path_of(NAME).write_bytes(bytes(len(DATA)))
                relay.send("a", UPDATE)
                await until(lambda: server.turned_away)
                assert ("hash" in next(iter(server.turned_away)), port.received.empty()) == (
                    True,
                    True,
                )
                port.fetchers["c"].piece = lambda wanted: Piece("0" * 64, 0, b"")
                await until(lambda: relay.links and len(server.links) == 2)
                relay.send("a", UPDATE)
                await until(lambda: port.fetchers["a"].sources["c"].download)
                author.send("a", UPDATE)
                assert await port.received.get() == ("a", "b", WHOLE)
                await port.fetchers["a"].close()

    asyncio.run(play())


def test_only_what_was_offered_can_be_fetched(port):
    async def play():
        port.store("a").put(NAME, DATA)
        await port.network("a")
        fetcher, wanted = port.fetchers["a"], Fetch(NAME, 7, 1 << 30)
        assert fetcher.piece(wanted).data == b""
        assert fetcher.outbound(UPDATE) == Offer(UPDATE, len(DATA))
        assert fetcher.piece(wanted).data == DATA[7:][: codec.CHUNK_BYTES]
        assert fetcher.piece(Fetch(NAME, (1 << 64) - 1, 1)).data == b""

    asyncio.run(play())


@pytest.mark.parametrize(("pace", "merged"), [(0, "abc"), (20, "abcd")])
def test_a_peer_waits_for_a_neighbour_as_long_as_its_links_need(pace, merged):
    bench = Bench(rounds=1)
    bench.blocked = lambda sender, _: sender == "d" and bench.now < 30
    for peer in bench.peers.values():
        peer.transfer_seconds = pace
    bench.agreed()
    assert "".join(bench.peers["a"].history.rounds[0].updates) == merged


def test_two_peers_with_no_link_are_in_every_merge_of_each_other():
    bench = Bench(rounds=4)
    bench.blocked = lambda *pair: {*pair} == {"c", "d"}
    for name, other in ("cd", "dc"):
        bench.peers[name].anti_entropy.unlinked = {other}
    bench.agreed()
    assert {len(r.updates) for peer in bench.peers.values() for r in peer.history.rounds} == {4}
