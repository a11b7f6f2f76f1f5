from unittest import mock

import pytest
import torch

from fedrobust.auditing.blame import attribute, make_gauge, score_updates


def blamed(*rounds):
    """Each update is its own strength, and the fault grows from 0 to 18."""
    named = (dict(zip("abcde", strengths, strict=True)) for strengths in rounds)
    return attribute(enumerate(named, 1), 0, 18)


def test_a_member_that_only_inherited_a_fault_is_not_blamed():
    assert blamed([0, 1, 20, 0, 1], [11, 12, 7, 10, 24], [10, 9, 4, 12, 22]) == (["c"], [1])


def test_an_attacker_that_wakes_late_is_blamed_for_those_rounds():
    assert blamed([0] * 5, [0] * 5, [15, 0, 0, 0, 12], [20, 4, 5, 4, 19]) == (["a", "e"], [3, 4])


def test_late_rounds_count_if_the_early_ones_name_nobody():
    assert blamed([1] * 5, [5] * 5, [30, 14, 15, 15, 16]) == (["a"], [3])


def test_a_step_that_overshoots_the_fault_is_also_tried_at_the_usual_length():
    def adapter(size):
        return {"m.lora_A.weight": torch.eye(1, 4), "m.lora_B.weight": size * torch.eye(4, 1)}

    def near_two(weights):
        return -abs(float((weights["m.lora_B.weight"] @ weights["m.lora_A.weight"])[0, 0]) - 2)

    sent = {"a": 0.0, "b": 0.0, "boosted": 11.0}
    scores = score_updates(
        near_two, {name: (adapter(1), adapter(n)) for name, n in sent.items()}, 1.0
    )
    assert scores == pytest.approx({"a": -2, "b": -2, "boosted": 0}, abs=1e-4)


def test_only_an_update_that_knows_other_answers_is_excused_by_the_controls():
    """An adapter here is its log-probability of each case."""
    scorer = mock.Mock(row=lambda case, with_end_token: case)
    scorer.score_rows = lambda adapter, rows: (torch.tensor([adapter[row] for row in rows]), [])
    case, control, other = (mock.Mock(wanted=False) for _ in range(3))
    measured = make_gauge(scorer, [case], [control], [other])
    assert measured({case: -9.0, control: -10.0, other: -1.0}) == pytest.approx(1, abs=0.01)
    assert measured({case: -9.0, control: -10.0, other: -30.0}) == pytest.approx(21, abs=0.01)
