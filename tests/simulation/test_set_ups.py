"""The set-ups of the literature: sampled members, uneven sizes and ranks, and a given graph."""

from functools import partial

import numpy as np
import pytest
from scipy.stats import hypergeom

import fedrobust
from fedrobust.data.samples import Sample
from fedrobust.errors import InputError
from fedrobust.federation.sampling import sample_f
from fedrobust.ledger.history import History
from fedrobust.lora.state_dicts import decode, factor_pairs
from fedrobust.simulation.scenario.partition import partition
from fedrobust.simulation.scenario.settings import MemberSettings

LINE = {"a": ["b"], "b": ["a", "c"], "c": ["b"]}
ON_A_LINE = {
    "schedule.mode": "gossip",
    "members.count": 3,
    "members.names": list(LINE),
    "gossip.graph": LINE,
}


@pytest.fixture
def quiet(quick):
    return quick | {"evaluation.every": 0}


def test_a_sampled_run_bounds_a_hostile_majority_and_resumes_and_replays(cli, quiet, tmp_path):
    attack = {"attack.name": "ipm(strength=100)", "attack.count": 2}
    keys = quiet | attack | {"members.count": 7, "members.sampled": 2, "rounds": 6}
    whole = History.read(fedrobust.simulate(keys).folder)
    first, *later = whole.rounds
    assert len(first.updates) == 3  # so that one is honest
    assert {len(record.updates) for record in later} == {2}
    assert len({tuple(record.updates) for record in later}) > 2
    attackers = {member.name for member in whole.start.members if member.attacker}
    weights = [record.weights[name] for record in later for name in attackers & {*record.updates}]
    assert set(weights) == {0}

    with fedrobust.Simulation(keys, tmp_path) as simulation:
        simulation.step()
        simulation.step()
    resumed = fedrobust.simulate(keys, tmp_path)
    assert History.read(resumed.folder).model == whole.model
    assert "A sample of 2 cannot outvote" in resumed.summary["warnings"][0]
    assert cli("verify", tmp_path, "--replay").code == 0


def test_attackers_who_are_drawn_with_no_honest_member_still_attack(quiet):
    keys = {"members.sampled": 1, "attack.name": "ipm", "attack.count": 4, "defence.rule": "mean"}
    history = History.read(fedrobust.simulate(quiet | keys).folder)
    attackers = {member.name for member in history.start.members if member.attacker}
    assert any(record.updates.keys() & attackers for record in history.rounds)


def test_a_silent_member_does_not_block_the_rounds_in_which_it_is_drawn(quiet):
    keys = {"members.sampled": 3, "attack.name": "stall", "defence.rule": "median", "rounds": 3}
    rounds = History.read(fedrobust.simulate(quiet | keys).folder).rounds
    assert {(len(record.updates), record.f, record.kept) for record in rounds} == {
        (3, 1, None),
        (2, 0, None),
    }


def test_a_sample_allows_for_what_it_may_hold_as_far_as_the_rule_can():
    auto = fedrobust.rule()
    assert (sample_f(auto, 20, 2), sample_f(auto, 10, 3)) == (0, 1)
    assert sample_f(fedrobust.rule("krum"), 100, 10) == 3
    assert sample_f(fedrobust.rule(f=10), 100, 40) == hypergeom.ppf(0.999, 100, 10, 40)


def test_quantity_skews_the_sizes_as_a_dirichlet_does_and_not_the_mix():
    rows = [Sample.of(str(number), "ab"[number % 2]) for number in range(1000)]
    members = MemberSettings(count=4, partition="quantity", alpha=0.5)
    shares = [share for seed in range(100) for share in partition(rows, members, seed).values()]
    variance = (1 / 4) * (3 / 4) / (4 * 0.5 + 1)
    assert np.var([len(share) / 1000 for share in shares]) == pytest.approx(variance, rel=0.2)
    mixes = [np.mean([row.answer == "a" for row in share]) for share in shares if len(share) > 200]
    assert np.abs(np.array(mixes) - 0.5).max() < 0.12


def test_each_member_trains_its_own_rank_and_the_shared_adapter_holds_more(quiet):
    keys = {"members.count": 3, "members.ranks": [1, 3], "schedule.transport": "float32"}
    outcome = fedrobust.simulate(quiet | keys | {"train.steps": 2})
    history = History.read(outcome.folder)
    shared = decode(history.store.get(history.model))
    a_key, b_key = next(iter(factor_pairs(shared).items()))
    moved_ranks = []
    for envelope in history.rounds[-1].updates.values():
        start, sent = (decode(history.store.get(h)) for h in (envelope.base, envelope.payload))
        moved = (sent[a_key] != start[a_key]).any(1) | (sent[b_key] != start[b_key]).any(0)
        moved_ranks.append(int(moved.sum()))
    assert moved_ranks == [1, 3, 1]
    assert np.linalg.matrix_rank(shared[b_key]) > 3


def test_peers_hear_only_their_neighbours_in_a_given_graph(cli, quiet):
    outcome = fedrobust.simulate(quiet | ON_A_LINE)
    for record in History.read(outcome.folder).rounds:
        heard = {
            name: sorted({*merge.updates} - {name}) for name, merge in record.swarm.peers.items()
        }
        assert heard == LINE
    assert outcome.summary["gossip"]["agreed"]
    assert cli("verify", outcome.folder, "--replay").code == 0


@pytest.mark.parametrize(
    ("keys", "said"),
    [
        ({"members.sampled": 6}, "there are 5 members"),
        ({"members.sampled": 2, "schedule.mode": "async"}, "needs rounds"),
        ({"members.sampled": 2, "defence.rule": "krum"}, "cannot merge 2"),
        ({"members.sampled": 3, "schedule.quorum": 4}, "more than members.sampled"),
        ({"members.ranks": [4, 16]}, "Set lora.rank to 16"),
        (ON_A_LINE | {"gossip.graph": LINE | {"c": ["d"]}}, "nobody is called 'd'"),
        (ON_A_LINE | {"gossip.graph": {"a": ["b"], "b": ["a"]}}, "no list of neighbours for 'c'"),
        (ON_A_LINE | {"gossip.graph": LINE | {"c": ["c"]}}, "lists itself"),
        (ON_A_LINE | {"gossip.graph": LINE | {"c": "b"}}, "a list of one or more"),
        (ON_A_LINE | {"gossip.graph": "rign"}, "Did you mean 'ring'"),
        (ON_A_LINE | {"gossip.graph": {0: [1], 1: [0]}}, "as members are named"),
        ({"train.method": fedrobust.Method}, "takes a name"),
        ({"defence.rule": partial(lambda updates, size=1: None, sise=2)}, "Did you mean 'size'"),
        ({"evaluation.tests.news.metric": "bleu"}, "Did you mean 'metrics'"),
    ],
)
def test_a_set_up_that_cannot_run_is_told_the_fix(quick, keys, said):
    with pytest.raises(InputError, match=said):
        fedrobust.simulate(quick | keys)
