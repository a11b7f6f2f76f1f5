import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest
from hypothesis import given, settings, strategies as st

from fedrobust.errors import RefusedError
from fedrobust.identity.signing import Envelope
from fedrobust.runtimes.gossip.messages import (
    AgreementStatus,
    Blob,
    Certificate,
    Proof,
    Proposal,
    RosterNews,
    Status,
    Update,
)
from fedrobust.runtimes.gossip.transport import codec, link
from fedrobust.runtimes.gossip.transport.wire_pb2 import Chunk
from fedrobust.runtimes.versions import PROTOCOL_VERSION
from tests.gossip.bench import RUN, Bench, signed, through_the_wire

ROOT = Path(__file__).parents[2]

numbers = st.integers(0, 3) | st.integers(0, 2**32 - 1)
names = st.sampled_from("abcd") | st.text(min_size=1, max_size=9)
hashes = st.binary(min_size=32, max_size=32).map(bytes.hex)
phases = st.sampled_from(["", "enter", "prepare", "commit", "propose", "other"])
data = st.binary(min_size=1, max_size=40)
envelopes = st.builds(signed, st.just("d"), phases, numbers, data) | st.builds(
    Envelope, run=st.just(RUN), organisation=names, node=numbers, sequence=numbers, base=hashes,
    payload=hashes, signature=st.just("00" * 64),
)  # fmt: skip


def few(of, least=0):
    return st.lists(of, min_size=least, max_size=4).map(tuple)


standings = st.none() | st.builds(
    AgreementStatus, numbers, st.none() | numbers, st.booleans(), st.booleans()
)
messages = st.one_of(
    st.builds(
        Status,
        numbers,
        few(names),
        st.dictionaries(names, numbers, max_size=3),
        few(hashes),
        few(envelopes),
        standings,
        st.booleans(),
    ),
    st.builds(Update, envelopes, data),
    st.builds(Blob, hashes, data),
    st.builds(RosterNews, numbers, data),
    *(st.builds(kind, few(envelopes, 1)) for kind in (Proof, Proposal, Certificate)),
)


def test_the_generated_code_is_not_stale(tmp_path):
    command = [sys.executable, "-m", "grpc_tools.protoc", "-Iproto/fedrobust/gossip", "wire.proto"]
    subprocess.run([*command, f"--python_out={tmp_path}"], cwd=ROOT, check=True)
    kept = ROOT / "fedrobust/runtimes/gossip/transport/wire_pb2.py"
    assert (tmp_path / kept.name).read_text() == kept.read_text(), "run: make proto"


@given(messages)
@settings(max_examples=100)
def test_every_message_survives_the_wire(message):
    assert through_the_wire(message) == message


def test_a_large_adapter_goes_in_chunks():
    update = Update(signed("a", "", 1), bytes(range(256)) * 2500)
    assert (len(list(codec.chunks(RUN, update))), through_the_wire(update)) == (4, update)


@given(messages, st.lists(st.tuples(st.integers(0, 999), st.binary(max_size=3)), max_size=4))
@settings(max_examples=300)
def test_damaged_bytes_are_refused_or_make_a_sound_message(message, damage):
    raw = bytearray(next(codec.chunks(RUN, message)))
    for at, others in damage:
        raw[at % len(raw) : at % len(raw) + 1] = others
    with suppress(RefusedError):
        head, size = codec.read_header(RUN, bytes(raw))
        whole = codec.with_pieces(head, [b"x"] * bool(size))
        assert through_the_wire(whole) == whole


@given(st.lists(st.tuples(messages, st.integers(0, 2)), max_size=6))
@settings(max_examples=40)
def test_no_messages_from_one_member_stop_the_others(barrage):
    bench = Bench(absent="d", rounds=1)
    for message, turns in barrage:
        for name in bench.peers:
            with suppress(RefusedError):
                bench.send("d", name, message)
        for _ in range(3 * turns):
            bench.turn()
    assert bench.agreed()
    assert all(peer.membership.proofs.keys() <= {"d"} for peer in bench.peers.values())


@pytest.mark.parametrize(
    ("header", "cause"),
    [
        ({"version": PROTOCOL_VERSION - 1, "status": {}}, "another version"),
        ({"run": "other", "status": {}}, "another run"),
        ({"size": 5, "status": {}}, "size does not suit"),
        ({"status": {"missing": [bytes(32)] * 65}}, "over 64"),
        ({"blob": b"short", "size": 1}, "wrong length"),
        ({"proof": {}}, "empty"),
        ({"blob": bytes(2 << 20)}, "oversize"),
    ],
)
def test_headers_are_refused_with_their_cause(header, cause):
    raw = Chunk(header={"version": PROTOCOL_VERSION, "run": RUN} | header).SerializeToString()
    with pytest.raises(RefusedError, match=cause):
        codec.read_header(RUN, raw)


def test_an_organisation_has_one_budget_of_size_streams_and_rate():
    limiter, update = link.RateLimiter(1000), Update(signed("a", "", 1))
    with pytest.raises(RefusedError, match="oversize"):
        limiter.open("a", update, 1001, 0)
    *_, deadline = (limiter.open("a", update, 1000, 0) for _ in range(link.MAX_STREAMS))
    with pytest.raises(RefusedError, match="too many streams"):
        limiter.open("a", update, 1000, 0)
    assert limiter.open("b", update, 1000, 0) < limiter.open("a", update, 1000, deadline)
    with pytest.raises(RefusedError, match="rate"):
        [limiter.charge("b", 0, 0) for _ in range(1000)]
    limiter.charge("b", 0, 1)
