"""The hook of ``train.method``, in each runtime. ``strategies/tests`` has the papers' equations."""

import pytest
import torch

import fedrobust
from fedrobust.errors import InputError, RefusedError
from fedrobust.ledger.history import History
from fedrobust.lora.state_dicts import decode, factor_pairs
from fedrobust.lora.transports import checked_notes, unpack
from fedrobust.simulation.scenario.demo_task import demo_task
from fedrobust.training.learner import Learner
from fedrobust.training.local import LocalTraining
from fedrobust.training.settings import LoraSettings, ModelSettings, TrainSettings

SCAFFOLD = {"train.method": "scaffold", "defence.rule": "flat:by_size"}
FEDSA = {"train.method": "fedsa_lora", "defence.rule": "flat:mean"}
WEIGHTS = "adapter_model.safetensors"

OWN_METHODS = """
import torch
import fedrobust

class Counting(fedrobust.Method):
    def train(self, turn):
        turn.state["turns"] = turn.state.get("turns", torch.zeros(())) + 1
        turn.notes["turns"] = turn.state["turns"]
        turn.notes["heard"] = turn.reply.get("total", torch.zeros(()))
        return turn.start

    def combine(self, notes, reply, members):
        return {"total": reply.get("total", 0) + torch.tensor(float(len(notes) * members))}

class Forgetful(fedrobust.Method):
    def train(self, turn):
        turn.train(turn.start)
"""


@pytest.fixture
def small(quick):
    return quick | {"members.count": 3, "evaluation.every": 0}


@pytest.fixture
def own_methods(tmp_path, monkeypatch):
    (tmp_path / "own_methods.py").write_text(OWN_METHODS)
    monkeypatch.syspath_prepend(tmp_path)


def test_drift_is_added_after_every_step_and_only_the_first_directions_train(tiny):
    learner = Learner(ModelSettings(name=tiny), LoraSettings())
    start = learner.initial(0)
    training = LocalTraining(learner, demo_task()[0][:24], TrainSettings(steps=3), 1, 0, {}, rank=2)
    drift = {key: torch.full_like(factor, 0.01) for key, factor in start.items()}
    trained = training.train_on(start, training.batches_of(1), 1, drift=drift)
    for a_key, b_key in factor_pairs(start).items():
        for moved in (trained[a_key] - start[a_key], (trained[b_key] - start[b_key]).T):
            assert (moved[2:] - 0.03).abs().max() < 1e-6
            assert (moved[:2] - 0.03).abs().max() > 1e-3


@pytest.mark.parametrize("keys", [{"members.sampled": 2}, {"schedule.mode": "async"}])
@pytest.mark.usefixtures("own_methods")
def test_state_stays_with_a_member_and_the_reply_comes_with_its_version(small, keys):
    keys = small | keys | {"train.method": "own_methods:Counting", "rounds": 3}
    history = History.read(fedrobust.simulate(keys).folder)
    turns = dict.fromkeys((member.name for member in history.start.members), 0)
    totals = [0]
    for record in history.rounds:
        for name, envelope in record.updates.items():
            turns[name] += 1
            sent = decode(history.store.get(envelope.payload))
            assert sent["note/turns"] == turns[name]
            assert sent["note/heard"] == totals[envelope.sequence - 1]
        totals.append(totals[-1] + 3 * len(record.updates))
    assert max(turns.values()) > 1


def test_scaffold_resumes_to_the_same_adapter_and_replays(cli, small, tmp_path):
    keys = small | SCAFFOLD | {"members.partition": "quantity"}
    whole = fedrobust.simulate(keys)
    with fedrobust.Simulation(keys, tmp_path) as simulation:
        simulation.step()
    resumed = fedrobust.simulate(keys, tmp_path)
    assert len({(run.folder / "adapter" / WEIGHTS).read_bytes() for run in (whole, resumed)}) == 1
    assert cli("verify", tmp_path, "--replay").code == 0

    history = History.read(tmp_path)
    rows = {member.name: member.rows for member in history.start.members}
    assert history.rounds[0].weights == pytest.approx({name: rows[name] / 80 for name in rows})


@pytest.mark.parametrize("mode", ["sync", "gossip"])
def test_a_member_ends_with_its_own_version_and_its_b_never_leaves_it(small, mode):
    outcome = fedrobust.simulate(small | FEDSA | {"schedule.mode": mode})
    with pytest.raises(fedrobust.InputError, match="personal/member-1"):
        fedrobust.ask(outcome.folder, "Hello")
    history = History.read(outcome.folder)
    shared = decode((outcome.folder / "adapter" / WEIGHTS).read_bytes())
    own = decode((outcome.folder / "personal/member-1" / WEIGHTS).read_bytes())
    envelope = history.rounds[-1].updates["member-1"]
    base = decode(history.store.get(envelope.base))
    sent = unpack(history.start.transport, base, history.store.get(envelope.payload))
    assert not any(sent[b_key].any() for b_key in factor_pairs(sent).values())
    for a_key, b_key in factor_pairs(own).items():
        assert own[b_key].any()
        assert torch.equal(own[a_key], shared[a_key])


@pytest.mark.parametrize(
    ("keys", "said"),
    [
        (SCAFFOLD | {"schedule.mode": "gossip"}, "needs a server"),
        ({"train.method": "scaffold"}, 'Put "flat:"'),
        ({"train.method": "flexlora", "defence.rule": "fedit"}, 'without "flat:"'),
        ({"train.method": "flora"}, "lora.rank"),
        (FEDSA | {"lora.freeze_a": True}, "lora.freeze_a"),
        (FEDSA | {"privacy.epsilon": 4.0}, "does not hold with train.method"),
        ({"train.method": "scafold"}, "Did you mean 'scaffold'"),
        ({"train.method": "own_methods:Forgetful"}, "must return the keys and shapes"),
    ],
)
@pytest.mark.usefixtures("own_methods")
def test_a_method_that_cannot_run_is_told_the_fix(small, keys, said):
    with pytest.raises(InputError, match=said):
        fedrobust.simulate(small | keys)


@pytest.mark.parametrize(
    "note",
    [
        {"note/w": torch.ones(3)},
        {"note/w": torch.tensor([1.0, torch.nan])},
        {"note/rows": torch.ones(2)},
        {"note/rows": torch.tensor(1e30)},
        {"note/rows": torch.tensor(3)},
    ],
)
def test_a_malformed_note_is_refused(note):
    with pytest.raises(RefusedError, match="note"):
        checked_notes({"w": torch.zeros(2)}, note)
