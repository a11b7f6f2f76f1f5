import numpy as np
import pytest
import torch

import fedrobust
from fedrobust.aggregation.admission import Layout
from fedrobust.aggregation.origin import Origin
from fedrobust.federation.pipeline import RoundPipeline
from fedrobust.federation.server_step import server_step
from fedrobust.ledger.history import History
from fedrobust.lora.state_dicts import decode
from tests.aggregation.test_even import updates


def step(points, rule="auto", beta1=0.9):
    sent = [{"w": torch.from_numpy(point)} for point in points]
    chain, members = fedrobust.rule(rule), range(len(points))
    pipeline = RoundPipeline(chain, Layout.of(sent[0], flat=True), None, members=members)
    pipeline.server_step = server_step(chain, [], beta1)
    for member in members:
        pipeline.admit(member, sent[member])
    return pipeline.merge(0).server_step


def test_it_makes_up_for_unlike_updates():
    assert [step(np.eye(n)) for n in (4, 100)] == [2, 3]
    assert [step(np.eye(n), beta1=0) for n in (1, 4, 100)] == [1, 2.8, 4]
    assert step(updates([0] * 10)) == 1


@pytest.mark.parametrize("rule", ["mean", "fedavg", "multikrum", "median", "caf", "auto+fedadam"])
def test_a_published_rule_runs_as_published(rule):
    assert step(np.eye(10), rule) == 1


@pytest.mark.parametrize("alike", [0.0, 0.05, 0.15, 0.22, 0.3])
@pytest.mark.parametrize("attack", ["opposed", "noise", "mean", "zero"])
def test_attackers_cannot_choose_it(alike, attack):
    points = updates([0] * 10, alike=alike)
    points[5:] += 0.3 * updates([0] * 5, seed=2, alike=0)  # members differ in how noisy they are
    clean, mean = step(points), points[3:].mean(axis=0)
    noise = updates([0, 1, 2], seed=1, alike=0)
    points[:3] = {"opposed": -mean, "noise": noise, "mean": mean, "zero": 0 * mean}[attack]
    assert step(points) == pytest.approx(clean, abs=0.3)


def test_gossip_goes_as_far_as_a_server(quick, tmp_path):
    keys = quick | {"rounds": 4, "schedule.server_step": 2.5, "attack.name": "none"}
    keys |= {"train.learning_rate": 1e-3}
    models = {}
    for mode in ("sync", "gossip"):
        run = fedrobust.simulate(keys | {"schedule.mode": mode}, tmp_path / mode)
        history = History.read(run.folder)
        models[mode] = decode(history.store.get(history.model))
        assert run.summary["server_step"] == 2.5
    server = Origin(models["sync"], history.start.scale, flat=False)
    assert server.step_to(models["gossip"]).norm() < 0.2 * server.vector.norm()
