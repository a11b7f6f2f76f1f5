import numpy as np
import pytest

import fedrobust
from fedrobust.federation.settings import Gossip
from fedrobust.runtimes.gossip.topology import Topology, chance_of_too_many, describe_tolerance

NAMES = [f"m{number}" for number in range(40)]


def test_neighbours_depend_on_the_peers_own_secret_and_the_epoch():
    def drawn(secret, step, **keys):
        return Topology(Gossip(**keys), secret).neighbours("m0", NAMES, step)

    assert drawn("s", 1, graph="ring") == ["m1", "m39"]
    assert drawn("s", 1, graph="complete") == NAMES[1:]
    assert drawn("s", 1, graph="regular") == drawn("s", 9, graph="regular")
    assert (
        drawn("t", 1, epoch=2)
        != drawn("s", 1, epoch=2)
        == drawn("s", 2, epoch=2)
        != drawn("s", 3, epoch=2)
    )
    assert len({*drawn("s", 1)} - {"m0"}) == 12


def test_the_stated_chance_is_what_draws_give():
    def unlucky(trial):
        graph = Topology(Gossip(degree=6), str(trial))
        draws = (
            graph.neighbours("m0", NAMES, step) for step in range(1, 36)
        )  # one for each honest
        return any(len({*each} & {*NAMES[-5:]}) > 2 for each in draws)

    seen = np.mean([unlucky(trial) for trial in range(400)])
    assert seen == pytest.approx(chance_of_too_many(40, 6, 2, 5, 1), abs=0.07)


@pytest.mark.parametrize(
    ("rule", "graph", "n", "said"),
    [
        ("caf", "auto", 10, "complete graph of 10, with 9 neighbour(s) each, caf tolerates 3"),
        ("cs_plus", "auto", 10, "tolerates 1 attacker"),
        ("caf", "ring", 10, "tolerates 0"),
        ("mean", "auto", 10, "no guarantee"),
        ("caf", "auto", 1000, "With 333, that chance is 100%"),
    ],
)
def test_start_up_says_what_is_tolerated(rule, graph, n, said):
    assert said in describe_tolerance(Gossip(graph=graph), fedrobust.rule(rule), n, 8)


@pytest.mark.parametrize(
    ("rule", "expected"),
    [
        ("cs_plus", 1 + (1 + 2 + 2 + 2) / 5),
        ("clipped_gossip", 1 + (1 + 2 + 3 + 14**0.5) / 5),
        ("balance(gamma=2.5)", 0.5 * 1 + 0.5 * (2 + 3) / 2),
    ],
)
def test_self_centred_rules_on_a_worked_example(rule, expected):
    points = [np.array([x]) for x in (2.0, 1.0, 3.0, 4.0, 100.0)]
    merged = fedrobust.aggregate(points, fedrobust.rule(rule, f=1), reference=points[1]).merged
    assert merged == pytest.approx(expected)


def test_twins_share_a_place_but_the_rule_keeps_enough_and_the_similar_stay():
    rng = np.random.default_rng(0)

    def merged(points, state=None, f=3):
        rule = fedrobust.rule("mean", f=f, filters=["duplicates"])
        return fedrobust.aggregate(points, rule, ids=list("abcdefghij"), state=state)

    honest = 50 + rng.normal(size=(10, 200))  # their cosines are all over 0.999
    assert merged(honest).reasons == {}
    clones = np.vstack([honest[:6], honest[6] + 0.1 * rng.normal(size=(4, 200))])
    assert merged(clones).weights == pytest.approx([1 / 7] * 6 + [1 / 28] * 4)
    assert merged(clones, f=4).weights[:6] == pytest.approx([1 / 9] * 6)
    drifting = np.vstack([honest[:6], honest[6] + 0.45 * rng.normal(size=(4, 200))])
    assert merged(drifting).reasons == {}
    assert merged(drifting, merged(clones).state).reasons.keys() == {*"ghij"}
