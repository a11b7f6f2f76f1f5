import pytest

from fedrobust import InputError
from fedrobust.agents.context import recovering, windows, without_mistakes
from fedrobust.agents.lessons import hard_won, shares
from fedrobust.simulation.scenario.settings import load_scenario
from tests.environments.playing import played

ERROR = {"role": "tool", "content": "Error: there is no such thing."}


@pytest.fixture(scope="module")
def tries():
    """Of three tasks, the first is sometimes solved, the second always, and the third never."""
    (first, second), failed = played("research", tasks=[0, 1]), played("research", "empty", [0, 2])
    detour = first.model_copy(update={"messages": [*first.messages[:3], *first.messages[1:]]})
    return [detour, failed[0], first, second, second, failed[1], failed[1]]


def test_only_the_shortest_success_at_a_task_that_was_also_failed_is_learnt(tries):
    assert hard_won(tries) == [tries[2]]


def test_new_tasks_go_where_the_last_could_teach_and_no_setting_is_given_up(tries):
    named = [
        each.model_copy(update={"environment": ["mixed", "easy", "hard"][each.task]})
        for each in tries
    ]
    mixed, easy, hard, untried = shares(["mixed", "easy", "hard", "untried"], named)
    assert mixed > untried > easy == hard > 0


def test_a_mistake_stays_in_view_untrained_and_a_busy_tool_is_no_mistake():
    (done,) = played("research(flakiness=0.4)", tasks=[1])
    goal, *steps = done.messages
    erring = [goal, steps[0], ERROR, *steps, steps[0], ERROR]
    assert without_mistakes(erring) == done.messages
    (window,) = windows(recovering(erring), 2048)
    assert window == [goal, steps[0] | {"weight": 0}, ERROR, *steps]
    assert list(windows(recovering([goal, steps[0], ERROR]), 2048)) == []


@pytest.mark.parametrize(
    ("keys", "told"),
    [
        ({"agent.harder": [{"lenght": 3}]}, "cannot change 'lenght'.*length"),
        ({"agent.harder": [{"difficulty": 9}]}, "agent.harder.0.difficulty is 9"),
        ({"agent.harder": ["length=3"]}, "agent.harder.0 is 'length=3'"),
        ({"agent.episodes": -1}, r"agent.episodes is -1[^\n]*\Z"),
    ],
)
def test_a_wrong_setting_is_named(keys, told):
    with pytest.raises(InputError, match=told):
        load_scenario({"agent.environments": ["research"]} | keys)
