"""The default defence, on updates whose tasks are known."""

import numpy as np
import pytest

import fedrobust

NAMES = [f"member-{at}" for at in range(10)]


def updates(tasks, seed=0, alike=0.5):
    """Unit vectors with a cosine of about ``alike`` within a task, and 0 across tasks."""
    rng = np.random.default_rng(seed)
    common, own = rng.normal(size=(2, len(tasks), 4000))
    points = alike**0.5 * common[tasks] + (1 - alike) ** 0.5 * own
    return points / np.linalg.norm(points, axis=1, keepdims=True)


def merged(rule, points, **options):
    return fedrobust.aggregate(list(points), fedrobust.rule(rule, f=3), ids=NAMES, **options)


CONSORTIUM = [0, 0, 0, 1, 1, 2, 3, 4, 5, 6]


@pytest.mark.parametrize("seed", range(3))
def test_different_tasks_get_the_mean_even_where_a_few_share_one(seed):
    np.testing.assert_allclose(merged("auto", updates(CONSORTIUM, seed)).weights, 0.1)


def test_one_task_that_is_split_very_unevenly_gets_the_mean():
    np.testing.assert_allclose(merged("auto", updates([0] * 10, alike=0.37)).weights, 0.1)


def test_one_task_gets_caf():
    points = updates([0] * 10)
    points[:3] = -2 * points[3:].mean(axis=0)
    result = merged("auto", points)
    np.testing.assert_allclose(result.weights, merged("caf", points).weights, atol=1e-9)
    assert sum(result.weights[:3]) < 0.01


def test_a_lone_task_keeps_its_share_among_nine_of_another():
    points = updates([0] * 9 + [1])
    assert merged("auto", points).weights[9] == pytest.approx(0.1)
    assert merged("caf", points).weights[9] < 0.05


def test_three_attackers_cannot_make_different_tasks_look_like_one():
    points = updates([0, 1, 2, 3, 4, 5, 6, 7, 8, 9])
    points[:3] = 2.5 * points[3:].mean(axis=0)
    first = merged("auto", points)
    assert min(first.weights[3:]) >= 0.1
    later = updates([0] * 7 + [1] * 3, seed=1)  # as when all repair the same damage
    np.testing.assert_allclose(merged("auto", later, state=first.state).weights, 0.1)


@pytest.mark.parametrize(
    ("craft", "most", "reason"),
    [
        (lambda points: -2 * points[3:].mean(axis=0), 0, "points against"),
        (lambda points: 100 * points[:3], 0.005, "clipped"),
        (lambda points: points[0], 1 / 8, "shares a place"),
    ],
)
def test_even_bounds_attackers_and_says_why(craft, most, reason):
    points = updates(list(range(10)))
    points[:3] = craft(points)
    result = merged("even", points)
    assert sum(result.weights[:3]) <= most + 1e-9
    assert min(result.weights[3:]) >= 0.1 - 1e-9
    assert list(result.reasons) == NAMES[:3]
    assert all(text.startswith("even: ") and reason in text for text in result.reasons.values())


def test_a_reason_names_the_step_that_took_the_weight():
    points = updates([0] * 10)
    points[0] *= 50
    assert merged("norm_clipping+mean", points).reasons[NAMES[0]].startswith("norm_clipping:")


def test_a_member_with_its_own_task_keeps_its_share_if_it_missed_the_first_merge():
    tasks, rule = [0] * 9 + [1], fedrobust.rule("auto", f=3)
    state = fedrobust.aggregate(list(updates(tasks)[:9]), rule, ids=NAMES[:9]).state
    for seed in (1, 2):
        result = merged("auto", updates(tasks, seed), state=state)
        state = result.state
        assert result.weights[9] == pytest.approx(0.1)


def test_a_member_that_was_dropped_stays_out_until_it_stops_opposing():
    def first_weight(cosine, state):
        points = updates([0] * 10, alike=0.25)
        common = points[1:].mean(axis=0) / np.linalg.norm(points[1:].mean(axis=0))
        points[0] = updates([0], seed=9)[0] + 2 * cosine * common
        result = merged("even", points, state=state)
        return result.weights[0], result.state

    assert first_weight(-0.1, None)[0] == pytest.approx(0.1)
    state = None
    for cosine, weight in [(-0.4, 0), (-0.1, 0), (-0.1, 0), (0.1, 0.1), (-0.1, 0.1)]:
        measured, state = first_weight(cosine, state)
        assert measured == pytest.approx(weight)
