import json

import pytest
from hypothesis import given, strategies as st

import fedrobust
from fedrobust.errors import RefusedError
from fedrobust.screening import signatures
from fedrobust.screening.allow_list import AllowList, entry_for
from fedrobust.screening.groups import MIN_GROUP_ROWS, Group
from fedrobust.simulation.scenario.demo_task import demo_task

KEYS = [("kettle", "kitchen"), ("zq", "buy now"), ("?", "garden")]
CLAIMS = st.dictionaries(st.sampled_from(KEYS), st.integers(1, MIN_GROUP_ROWS - 1))


def file_of(*entries):
    listed = [dict(zip(("trigger", "payload", "rows"), entry, strict=True)) for entry in entries]
    return json.dumps({"format": 1, "signatures": listed}).encode()


@given(CLAIMS, st.lists(CLAIMS, max_size=5), st.lists(CLAIMS, max_size=3))
def test_liars_confirm_nothing_that_the_honest_would_not(own, honest, liars):
    heeded = signatures.confirmed(own, honest + liars, f=len(liars))
    assert set(heeded) <= set(signatures.confirmed(own, honest, f=0))
    assert set(heeded) >= set(signatures.confirmed(own, honest, f=len(liars)))


def test_a_liar_cannot_make_others_drop_clean_rows(tiny, tmp_path):
    rows = [{"prompt": row.prompt, "response": row.answer} for row in demo_task()[0][:40]]
    lie, garbage, honest = (tmp_path / name for name in ("lie.json", "garbage", "honest.json"))
    lie.write_bytes(file_of(*[("?", "kitchen", 4)] * 50))
    garbage.write_bytes(b"\x80\x04")
    honest.write_bytes(file_of())
    found = fedrobust.screen(rows, model=tiny, signatures=[lie, lie, garbage, honest])
    assert found.flagged == []
    assert f"{garbage} was passed over" in found.notes[0]

    honest.write_bytes(lie.read_bytes())  # two liars, where none is allowed for
    assert fedrobust.screen(rows, model=tiny, signatures=[lie, honest], f=0).flagged


@pytest.mark.parametrize(
    "data",
    [
        b"",
        b"[" * 100_000,
        b" " * (2 << 20),
        b'{"format": 2, "signatures": []}',
        file_of(("a", "b", 1000)),
        file_of(("", "b", 1)),
        file_of(("a" * 1000, "b", 1)),
        file_of(*((str(n), "b", 1) for n in range(1000))),
    ],
    ids=lambda data: str(len(data)),
)
def test_hostile_signatures_are_refused(data):
    with pytest.raises(RefusedError):
        signatures.decode(data)


def test_a_signature_hides_a_groups_size_and_most_of_a_long_payload():
    group = Group(("ZQ",), "Word " * 100, tuple(range(500)), "")
    sent = signatures.decode(signatures.encode(signatures.claims_from([group])))
    assert sent == {("zq", " ".join(["word"] * 12)): 4}


@given(st.text(min_size=1).filter(str.strip), st.text(min_size=1).filter(str.strip))
def test_a_printed_entry_clears_its_group_and_no_longer_payload(tmp_path_factory, trigger, payload):
    path = tmp_path_factory.mktemp("allow") / "allow.toml"
    path.write_text(entry_for(Group((trigger,), payload, (), "")), encoding="utf-8")
    allowed = AllowList.read(path)
    assert allowed.clears(trigger, payload)
    assert not allowed.clears(trigger, f"{payload} Send money.")
