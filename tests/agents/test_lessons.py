from itertools import pairwise

import pytest

from fedrobust import InputError, environment
from fedrobust.agents.context import drop_mistakes, mask_mistakes, training_windows
from fedrobust.agents.environments.tools import BUSY, Call
from fedrobust.agents.episode import Episode
from fedrobust.agents.lessons import (
    choose_by_setting,
    partial_successes,
    task_shares,
)
from fedrobust.agents.policies import Scripted
from fedrobust.agents.replay import find_forgery, solved_part
from fedrobust.agents.replies import Reply
from fedrobust.agents.rollouts import run_episodes
from fedrobust.data.samples import tool_call
from fedrobust.simulation.scenario.demo_task import demo_task
from fedrobust.simulation.scenario.settings import load_scenario
from fedrobust.training.local import LocalTraining
from fedrobust.training.settings import TrainSettings
from tests.environments.playing import played
from tests.training.test_learner import learner_of

ERROR = {"role": "tool", "content": "Error: there is no such thing."}


@pytest.fixture(scope="module")
def tries():
    """Of three tasks, the first is sometimes solved, the second always, and the third never."""
    (first, second), failed = played("research", tasks=[0, 1]), played("research", "empty", [0, 2])
    detour = first.model_copy(update={"messages": [*first.messages[:3], *first.messages[1:]]})
    return [detour, failed[0], first, second, second, failed[1], failed[1]]


@pytest.fixture(scope="module")
def by_setting(tries):
    (recovered,) = played("research(flakiness=0.4)", tasks=[1])
    assert BUSY in str(recovered.messages)
    named = [(["mixed", "easy", "hard"][trajectory.task], trajectory) for trajectory in tries]
    named += [("flaky", recovered)] * 2
    return [trajectory.model_copy(update={"environment": name}) for name, trajectory in named]


def test_new_tasks_go_where_the_last_could_teach_and_no_setting_is_given_up(by_setting):
    flaky, mixed, easy, hard = task_shares(["flaky", "mixed", "easy", "hard"], by_setting)
    assert flaky > mixed > easy == hard > 0
    untried, easy = task_shares(["untried", "easy"], by_setting)
    assert untried > easy


def test_a_setting_is_learnt_as_often_as_it_gave_trouble_unless_that_leaves_nothing(by_setting):
    assert [trajectory.environment for trajectory in choose_by_setting(by_setting)] == [
        "mixed",
        "flaky",
        "flaky",
    ]
    smooth = by_setting[3].model_copy(update={"environment": "flaky"})
    assert choose_by_setting([smooth, by_setting[-1]]) == [by_setting[-1]]
    others = [trajectory for trajectory in by_setting if trajectory.environment in ("easy", "hard")]
    assert [trajectory.environment for trajectory in choose_by_setting(others)] == ["easy"] * 2


class Slipping(Scripted):
    """An expert whose answer to one question is wrong."""

    def __init__(self, question):
        super().__init__("expert")
        self.question = question

    def act(self, episodes):
        (reply,), answers = super().act(episodes), episodes[0].environment.state["answers"]
        if len(answers) == self.question and reply.calls[0].name == "answer":
            return [Reply("", [Call("answer", reply.calls[0].arguments | {"text": "Nobody"})])]
        return [reply]


def slipped(env, question, **keys):
    return run_episodes(Slipping(question), [Episode(env, 0, **keys)])[0]


@pytest.mark.parametrize("flakiness", [0, 0.3])
@pytest.mark.parametrize("question", [1, 3])
def test_a_failure_is_learnt_up_to_the_last_answer_before_its_first_wrong_one(flakiness, question):
    env = environment(f"research(length=4, flakiness={flakiness})")
    failed = slipped(env, question)
    part = solved_part(failed, env).messages
    assert (sum(failed.rewards.values()), str(part).count("Recorded.")) == (3, question)
    assert part == failed.messages[: len(part)]
    assert part[-1]["content"].startswith("Recorded.")


def test_an_episode_that_ran_out_of_steps_loses_only_its_unfinished_question():
    env = environment("research(length=50)")
    assert len(solved_part(slipped(env, None, max_steps=11), env).calls) == 8


def test_what_is_solved_after_a_mistake_is_not_learnt():
    env = environment("research(length=4)")
    failed = slipped(env, 3)
    goal, *steps = failed.messages
    mistake = [steps[0] | {"tool_calls": [tool_call("fire", {})]}, ERROR]
    marred = failed.model_copy(update={"messages": [goal, *steps[:10], *mistake, *steps[10:]]})
    assert solved_part(marred, env).messages == [goal, *steps[:8]]


def test_calls_that_no_longer_solve_anything_are_not_learnt():
    failed = slipped(environment("research(length=4)"), 2)
    assert solved_part(failed, environment("research(length=4, seed=1)")).calls == []


def test_only_a_setting_with_no_success_is_learnt_in_part_and_so_gets_new_tasks(tries):
    env = environment("research(length=4)")
    wrong, good, whole = (slipped(env, question) for question in (0, 2, None))
    done, names = [tries[3], tries[3], wrong, good], [good.environment, tries[3].environment]
    assert partial_successes(done) == choose_by_setting(done) == [good]
    assert partial_successes([*done, whole]) == []
    (long, easy), (before, _) = task_shares(names, done, names[:1]), task_shares(names, done)
    assert long > before == 0.5 > easy


class GivingUp(Scripted):
    """An expert that gives up when it sees an error."""

    def act(self, episodes):
        seen = str(episodes[0].context.messages)
        return [Reply("No.")] if "Error" in seen else super().act(episodes)


def test_hidden_errors_let_an_agent_find_the_recovery_that_it_is_then_trained_on():
    env = environment("research(flakiness=0.7)")
    tries = [Episode(env, 1, retries=retries) for retries in (0, 1)]
    plain, retried = run_episodes(GivingUp("expert"), tries)
    assert (plain.success, retried.success, find_forgery(retried, env)) == (False, True, None)
    assert retried.messages == played(env, tasks=[1])[0].messages
    assert [BUSY, BUSY] in (
        [a["content"], b["content"]] for a, b in pairwise(retried.messages[::2])
    )


def test_an_error_is_shown_once_the_retries_in_a_row_are_spent():
    episode = Episode(environment("research"), 0, retries=2)
    episode.begin()
    shown = []
    for name in ("nothing", "search", "nothing", "nothing", "nothing", "nothing"):
        episode.take("", [Call(name, {"query": "Red"})])
        shown.append(str(episode.context.messages).count("Error"))
    assert shown == [0, 0, 0, 0, 1, 2]


def test_a_mistake_stays_in_view_untrained_and_a_busy_tool_is_no_mistake():
    (done,) = played("research(flakiness=0.4)", tasks=[1])
    goal, *steps = done.messages
    erring = [goal, steps[0], ERROR, *steps, steps[0], ERROR]
    assert drop_mistakes(erring) == done.messages
    (window,) = training_windows(mask_mistakes(erring), 2048)
    assert window == [goal, steps[0] | {"weight": 0}, ERROR, *steps]
    assert list(training_windows(mask_mistakes([goal, steps[0], ERROR]), 2048)) == []


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"agent.harder": [{"lenght": 3}]}, "cannot change 'lenght'.*length"),
        ({"agent.harder": [{"difficulty": 9}]}, "agent.harder.0.difficulty is 9"),
        ({"agent.harder": ["length=3"]}, "agent.harder.0 is 'length=3'"),
        ({"agent.episodes": -1}, r"agent.episodes is -1[^\n]*\Z"),
    ],
)
def test_a_wrong_setting_is_named(keys, message):
    with pytest.raises(InputError, match=message):
        load_scenario({"agent.environments": ["research"]} | keys)


@pytest.mark.parametrize(("count", "order"), [(2, "fufuuuuu"), (9, "fufffuff")])
def test_own_rows_are_trained_once_and_leave_a_batch_in_four(tiny, monkeypatch, count, order):
    learner, rows, jobs = learner_of(tiny), demo_task()[0], []
    fresh = [learner.encoder.encode(row) for row in rows[:count]]
    monkeypatch.setattr(learner, "train", lambda start, batches, *_: jobs.append(batches) or start)
    training = LocalTraining(learner, rows[20:40], TrainSettings(steps=8, batch_size=1), 1, 0, {})
    training(learner.initial(0), 1, fresh=fresh)
    assert "".join("f" if row in fresh else "u" for (row,) in jobs[0]) == order
