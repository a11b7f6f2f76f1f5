from collections import defaultdict

import numpy as np
import pytest

from fedrobust import InputError, environment
from fedrobust.agents.context import exchanges, recovering, windows, without_mistakes
from fedrobust.agents.environments.tools import BUSY, Call
from fedrobust.agents.episode import Episode
from fedrobust.agents.lessons import dealt, hard_won, shares
from fedrobust.agents.local import Exploring, Local
from fedrobust.agents.replies import Reply
from fedrobust.agents.rollouts import rolled_out
from fedrobust.agents.settings import Agent
from fedrobust.simulation.scenario.settings import load_scenario
from tests.environments.playing import played

ERROR = {"role": "tool", "content": "Error: there is no such thing."}


@pytest.fixture(scope="module")
def tries():
    """Of three tasks, the first is sometimes solved, the second always, and the third never."""
    (first, second), failed = played("research", tasks=[0, 1]), played("research", "empty", [0, 2])
    detour = first.model_copy(update={"messages": [*first.messages[:3], *first.messages[1:]]})
    return [detour, failed[0], first, second, second, failed[1], failed[1]]


def trained(lesson):
    return [at for at, (said, *_) in enumerate(exchanges(lesson.messages)) if said.get("weight", 1)]


def test_only_the_shortest_success_at_a_task_that_was_also_failed_is_learnt(tries):
    (lesson,) = hard_won(tries)
    assert (lesson.task, len(lesson.messages)) == (0, len(tries[2].messages))


def test_only_the_turns_at_which_failures_left_the_success_are_trained():
    (solved,) = played("research(length=2)", tasks=[0])

    def leaving(step):
        messages = [*solved.messages[: 1 + 2 * step], {"role": "assistant", "content": "Done."}]
        return solved.model_copy(update={"messages": messages, "reward": 0.0})

    (lesson,) = hard_won([leaving(5), solved, leaving(2), leaving(5)])
    assert trained(lesson) == [2, 5]


@pytest.mark.parametrize("first", [0, 96, 10**6])
def test_a_few_tasks_are_dealt_in_proportion(first):
    counts = np.bincount([dealt(np.array([0.25, 0.5, 0.25]), first + at) for at in range(8)])
    assert np.abs(counts - [2, 4, 2]).max() <= 1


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


def test_every_second_try_repeats_a_busy_call_and_those_turns_are_learnt(monkeypatch):
    """The agent takes the expert's steps in turn, and does not notice when one fails."""
    (sound,), flaky = played("research", tasks=[1]), environment("research(flakiness=0.5)")
    steps = [[Call(**said["tool_calls"][0]["function"])] for said in sound.messages[1::2]]
    left = defaultdict(lambda: iter(steps))
    monkeypatch.setattr(Local, "act", lambda _, own: [Reply("", next(left[e], [])) for e in own])
    policy = Exploring(None, Agent()).with_adapter({})
    plain, persistent = rolled_out(policy, [Episode(flaky, 1, attempt=n) for n in (0, 1)], 2)
    assert (plain.success, persistent.success) == (False, True)
    busy = [at for at, result in enumerate(persistent.messages[2::2]) if result["content"] == BUSY]
    (lesson,) = hard_won([plain, persistent])
    assert trained(lesson) == [at + 1 for at in busy]
