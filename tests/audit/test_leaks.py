import json

import numpy as np
import pytest

from fedrobust.auditing.leaks import epsilon_from, lower_bound, true_positives
from fedrobust.simulation.scenario.demo_task import demo_task


@pytest.mark.parametrize(
    ("candidates", "delta", "bound"), [(100, 0, 0.702), (100, 1e-4, 0.699), (1000, 1e-4, 0.673)]
)
def test_the_bound_is_that_of_the_papers_example(candidates, delta, bound):
    assert epsilon_from(candidates, 100, 75, delta, 0.05) == pytest.approx(bound, abs=1e-3)


def test_the_bound_is_near_and_under_the_epsilon_of_randomised_response():
    rng = np.random.default_rng(0)
    included = rng.random(5000) < 0.5
    told = included ^ (rng.random(5000) < 1 / (1 + np.e))
    assert 0.8 < lower_bound(told + 0.01 * rng.random(5000), included, 0, 0.05) < 1
    assert lower_bound(np.zeros(5000), included, 0, 0.05) == 0


def test_rows_are_found_above_all_but_a_hundredth_of_the_others():
    scores = np.array([*range(200), 197.5, 198.5, 196.5, 0])
    assert true_positives(scores, np.arange(204) >= 200).hits == 2
    assert true_positives(np.zeros(204), np.arange(204) >= 200).hits == 0


@pytest.fixture
def rows(tmp_path):
    lines = (json.dumps({"messages": row.messages}) for row in demo_task()[0][:400])
    path = tmp_path / "rows.jsonl"
    path.write_text("\n".join(lines))
    return path


def test_canaries_are_exposed_without_privacy_and_not_with_it(cli, tiny, rows):
    keys = {"rounds": 3, "train.steps": 50, "train.batch_size": 64, "train.learning_rate": 0.01}
    keys |= {"lora.top_layers": 0, "lora.rank": 16}
    plain = cli("audit", rows, "--leaks", "--model", tiny, "--json", keys=keys)
    assert (plain.code, plain.json["claimed"]) == (3, None)
    for leak in plain.json["leaks"][:2]:
        assert (leak["epsilon"] > 1.5, leak["extracted"]["value"] > 0.5) == (True, True)
    keys |= {"privacy.epsilon": 1, "train.steps": 4}
    private = cli("audit", rows, "--leaks", "--model", tiny, keys=keys)
    assert private.code == 0
    assert "and 1 is claimed" in private.out


def test_a_simulation_is_measured_as_it_was_run(cli, backdoored):
    ran = cli("audit", backdoored.folder, "--leaks", "--json", keys={"rounds": 1})
    honest = [member["name"] for member in backdoored.summary["members"] if not member["attacker"]]
    assert ran.json["member"] in honest
    assert len(ran.json["leaks"]) == 4


def test_too_few_rows_are_named(cli, tiny, rows):
    ran = cli("audit", rows, "--leaks", "--model", tiny, keys={"data.train_rows": 12})
    assert (ran.code, "takes 20 or more" in ran.err) == (2, True)
