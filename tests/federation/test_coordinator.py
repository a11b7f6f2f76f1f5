from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import fedrobust
from fedrobust.federation.coordinator import Coordinator
from fedrobust.federation.settings import Schedule
from fedrobust.identity.signing import Signer, digest, unframe
from fedrobust.ledger.history import History
from fedrobust.ledger.records import Metrics, Start
from fedrobust.lora.state_dicts import decode, encode
from fedrobust.member.session import MemberSession
from fedrobust.member.tasks import LastUpdate, Task
from fedrobust.review.roles import Capabilities
from fedrobust.training.local import LocalTraining
from fedrobust.training.settings import LoraSettings, TrainSettings
from tests.lora.making import a, adapter, federation

BASE, TRAINED = federation(0, 7, torch.float32)
TASK = Task("run", 1, digest(encode(BASE)), encode(BASE), flat=False, turn=1, stage=1)
KEYS = {f"m{at}": Signer.for_simulation(0, f"m{at}") for at in range(7)}
NAMES = list(KEYS)


def signed(name="m0", payload=None, task=TASK, key=None):
    return task.sign(name, KEYS[key or name], payload or encode(TRAINED[int(name[1])]))


def coordinator_in(folder, rule):
    keys, key = {name: [own.public] for name, own in KEYS.items()}, Signer.new()
    unused = {"scenario": {}, "identity": {}, "members": [], "peft_config": {}, "notes": []}
    unused |= {"frozen": None, "chat_template": None, "metrics": Metrics()}
    start = Start(run="run", coordinator=key.public, rounds=2, model=TASK.base, scale=1, **unused)
    history = History.begin(folder, start, [TASK.model], key)
    return Coordinator(history, Schedule(), rule, keys, "secret")


def decide(replies):
    with TemporaryDirectory() as folder:
        coordinator = coordinator_in(Path(folder), fedrobust.rule("krum", f=2))
        assert [coordinator.ask(name) for name in NAMES] == [TASK] * 7
        for name, data in replies:
            coordinator.receive(name, data)
        return coordinator.close()


def honest(names):
    return [(name, signed(name)) for name in names]


@pytest.mark.parametrize(
    ("data", "reason"),
    [
        (b"", "garbage"),
        (b"[" * 3000 + b"\n", "garbage"),
        (bytes(1 << 20), "oversize"),
        (signed()[:-1] + b"x", "not the one that was signed"),
        (signed("m1"), "signature"),
        (signed(task=replace(TASK, round=2)), "replay"),
        (signed(task=replace(TASK, run="other")), "replay"),
        (signed("m1", key="m0"), "replay"),
        (signed(task=replace(TASK, base="0" * 64)), "another model"),
        (signed("m0", b"\xff" * 99), "not a safetensors"),
        (signed("m0", encode({**BASE, a("q"): BASE[a("q")] * torch.nan})), "NaN"),
        (signed("m0", encode(adapter(np.random.default_rng(0), 4, torch.float32))), "rank 4"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_invalid_reply_is_refused_and_lowers_f(data, reason):
    record = decide([("m0", data), *honest(NAMES[1:])]).record
    (refusal,) = record.refusals
    assert refusal.member == "m0"
    assert reason in refusal.reason
    assert (record.f, record.kept, len(record.updates)) == (1, None, 6)


def test_a_second_reply_is_refused_and_the_first_stands():
    once = decide(honest(NAMES))
    twice = decide([*honest(NAMES), ("m0", signed("m0", encode(BASE)))])
    assert [refusal.reason for refusal in twice.record.refusals] == [
        "a second reply; the first stands"
    ]
    assert (twice.model, twice.record.f) == (once.model, 2)


def test_a_time_out_proves_nothing_so_too_few_keep_the_model():
    decision = decide(honest(NAMES[1:]))
    assert decision.model == TASK.model
    assert decision.record.f == 2
    assert "needs at least 7 updates, and it has 6" in decision.record.kept


def test_arrival_order_and_strangers_change_nothing():
    assert decide([("nobody", b"x"), *honest(NAMES[::-1])]) == decide(honest(NAMES))


def test_member_momentum_mixes_the_last_step_sent_with_the_new_one():
    def model(value):
        return encode({"w": torch.tensor([value])})

    learner = SimpleNamespace(settings=(None, LoraSettings()))
    member = MemberSession(
        "m0", KEYS["m0"], LocalTraining(learner, [], TrainSettings(momentum=0.25), 1, 0, {})
    )
    task, memory = replace(TASK, model=model(100.0), flat=True), LastUpdate(model(0.0), model(2.0))
    data = member.answer(task, memory, decode(model(110.0)))
    assert decode(unframe(data, [member.key.public])[1])["w"].item() == 100 + 0.25 * 2 + 0.75 * 10


def test_the_open_round_waits_only_for_trainers_after_the_roster_changes(tmp_path):
    coordinator = coordinator_in(tmp_path, fedrobust.rule("mean"))
    only_reviews = Capabilities(roles=["reviewer"])
    coordinator.take_capabilities("m6", only_reviews)
    coordinator.set_roster({name: coordinator.keys[name] for name in NAMES[:6]})
    coordinator.take_capabilities("m5", only_reviews)
    assert not coordinator.scheduler.waits_for("m5")
    assert coordinator.scheduler.is_due(0, 1, answered=NAMES[:5], expected=NAMES[:6])
