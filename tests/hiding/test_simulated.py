import numpy as np
import pytest

import fedrobust
from fedrobust import InputError
from fedrobust.aggregation.chain import rule
from fedrobust.aggregation.origin import Origin
from fedrobust.aggregation.rules import RULES
from fedrobust.federation.rounds import RecordedRound
from fedrobust.hiding.space import require_hideable
from fedrobust.ledger.history import History
from fedrobust.lora.state_dicts import decode
from fedrobust.lora.vector import combination
from fedrobust.simulation.second_server import SimulatedSecondServer

HIDDEN = {"privacy.hide_updates": True}


def test_each_merge_is_the_weighted_sum_and_the_defence_holds(cli, quick, tmp_path):
    keys = quick | HIDDEN | {"attack.name": "ipm(strength=50)", "schedule.transport": "float32"}
    assert cli("simulate", "--out", tmp_path, keys=keys).code == 0
    history = History.read(tmp_path)
    (attacker,) = (member.name for member in history.start.members if member.attacker)
    for record in history.rounds:
        assert record.weights[attacker] < 0.01 < sum(record.weights.values())
        recorded = RecordedRound.stored(history, record.number)
        unmask = SimulatedSecondServer(history, seed=0).unmask
        steps = [unmask(recorded.hidden, name) for name in record.weights]
        step = record.server_step * combination(steps, list(record.weights.values()))
        origin = Origin(decode(recorded.model), history.start.scale, flat=False)
        expected = origin.step_to(origin.after(step))
        merged = origin.step_to(decode(history.store.get(record.model)))
        assert (merged - expected).norm() < 0.02 * expected.norm()

    assert cli("verify", tmp_path, "--replay").code == 0
    changed = cli("simulate", "--out", tmp_path, keys=keys | {"privacy.hide_updates": False})
    assert "privacy.hide_updates was True" in changed.err


@pytest.mark.parametrize("name", ["krum", "flat:mean", "nnm+geomedian+fedadam"])
def test_other_rules_run_and_even_one_that_picks_a_single_update_hides_it(quick, tmp_path, name):
    fedrobust.simulate(quick | HIDDEN | {"defence.rule": name, "attack.name": "garbage"}, tmp_path)
    for record in History.read(tmp_path).rounds:
        assert not record.kept
        assert np.count_nonzero(list(record.weights.values())) >= 3
        assert len(record.refusals) == 1


def test_auditors_and_members_work_with_no_update_to_look_at(cli, quick, tmp_path):
    keys = {"defence.auditors": 1, "defence.audit_budget": 0.05, "defence.distil": True}
    keys |= {"members.count": 4, "attack.name": "none"}
    assert cli("simulate", "--out", tmp_path, keys=quick | HIDDEN | keys).code == 0
    history = History.read(tmp_path)
    assert history.rounds[-1].review.searched
    assert len(list((tmp_path / "personal").iterdir())) == 4
    assert cli("audit", tmp_path, "--budget", 0.05).code in (0, 3)


def test_only_the_rules_that_read_coordinates_or_an_anchor_are_refused():
    refused = set()
    for name in RULES.builtins:
        try:
            require_hideable(rule(name, f=1), n=10)
        except InputError as error:
            assert str(error).startswith(name)  # noqa: PT017
            refused.add(name)
    coordinates = {"bulyan", "flame", "foolsgold", "freqfed", "meamed", "median", "trimmed_mean"}
    anchors = {"balance", "centred_clipping", "clipped_gossip", "cs_plus", "fltrust"}
    assert refused == coordinates | anchors

    def peeking(updates):
        return np.ones(len(next(updates.coordinates())))

    with pytest.raises(InputError, match="The filter peeking needs more"):
        require_hideable(rule(filters=[peeking]), n=10)


def test_a_roster_whose_crowd_must_include_an_attacker_is_refused():
    require_hideable(rule("caf", f=1), n=4)
    with pytest.raises(InputError, match="3 members cannot leave 1 out"):
        require_hideable(rule("caf", f=1), n=3)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"schedule.mode": "gossip"}, 'schedule.mode = "gossip" needs more'),
        ({"schedule.mode": "async"}, 'schedule.mode = "async" needs more'),
        ({"train.momentum": 0.5}, "train.momentum needs more"),
        ({"defence.score_every": 1}, "defence.score_every needs more"),
        ({"members.count": 2, "attack.name": "none"}, "needs 3 to 1,000 members"),
        ({"defence.rule": "median"}, "median needs more"),
    ],
)
def test_what_needs_a_single_update_is_refused_by_name(cli, quick, tmp_path, keys, message):
    ran = cli("simulate", "--out", tmp_path / "run", keys=quick | HIDDEN | keys)
    assert ran.code == 2
    assert message in " ".join(ran.err.split())


def test_the_audit_of_leaks_shows_each_partys_view(cli, quick, tmp_path):
    (tmp_path / "scenario.toml").write_text('members.partition = "iid"')
    keys = quick | HIDDEN | {"members.count": 3, "data.train_rows": 90}
    report = cli("audit", tmp_path / "scenario.toml", "--leaks", "--json", keys=keys).json
    views = [leak["seen"] for leak in report["leaks"] if leak["rows"] == "canaries"]
    assert views == ["shared adapter", "each merge", "sketches", "updates"]
