"""Environments that are a file, or another project's. The real packages run, on loopback."""

import json
import socket
import threading
import time

import pytest

import fedrobust
from fedrobust import InputError
from fedrobust.agents.environments.named import ENVIRONMENTS
from fedrobust.agents.episode import Author, Episode
from fedrobust.agents.policies import Policy
from fedrobust.agents.replay import find_forgery
from fedrobust.agents.replies import Reply
from fedrobust.agents.rollouts import run_episodes
from tests.environments.playing import played


class Replying(Policy):
    """Takes each turn with a function of the last message's text."""

    author = Author("replying")

    def __init__(self, reply):
        self._reply = reply

    def act(self, episodes):
        return [self._reply(episode.messages[-1]["content"]) for episode in episodes]


def play(environment, reply, tasks=(0,), **options):
    episodes = [Episode(environment, task, **options) for task in tasks]
    return run_episodes(Replying(reply), episodes)


def write_sums(path, *, answers=True):
    rows = [{"prompt": f"{n} + 1", "response": str(n + 1)} for n in range(40)]
    keys = ["prompt", "response"] if answers else ["prompt"]
    path.write_text("".join(json.dumps({key: row[key] for key in keys}) + "\n" for row in rows))
    return str(path)


def test_a_file_of_prompts_asks_one_at_a_time_and_holds_some_out(tmp_path):
    sums = fedrobust.environment(f"prompts(source='{write_sums(tmp_path / 'a.jsonl')}', length=3)")
    (expert,) = played(sums, tasks=[0])
    assert [message["role"] for message in expert.messages] == ["user", "assistant"] * 3
    assert expert.success
    assert find_forgery(expert, sums) is None

    (wrong,) = play(sums, lambda _: Reply("0"))
    assert wrong.reward == 0
    forged = wrong.model_copy(update={"rewards": expert.rewards, "reward": 1.0})
    assert "earns 0" in find_forgery(forged, sums)

    training, held_out = (
        {sums.reset(n, held_out=side) for n in range(99)} for side in (False, True)
    )
    assert held_out
    assert not training & held_out


def test_a_check_that_takes_the_prompt_needs_no_answers_and_leaves_no_expert(tmp_path):
    def check(answer, prompt):
        return answer == str(int(prompt.split()[0]) + 1)

    source = write_sums(tmp_path / "a.jsonl", answers=False)
    sums = ENVIRONMENTS.builtins["prompts"](source=source, check=check)
    assert not sums.has_expert
    assert play(sums, lambda text: Reply(str(int(text.split()[0]) + 1)))[0].success
    assert not play(sums, lambda _: Reply("0"))[0].success


def test_a_check_is_given_silence_as_it_is_and_no_script_stands_in_for_an_expert(tmp_path):
    source = write_sums(tmp_path / "a.jsonl", answers=False)
    sums = ENVIRONMENTS.builtins["prompts"](source=source, check=lambda answer: answer != "")
    (silent,) = play(sums, lambda _: Reply(""))
    assert silent.reward == 0
    assert find_forgery(silent, sums) is None
    with pytest.raises(InputError, match="has no expert"):
        played(sums, tasks=[0])


def test_a_check_that_raises_is_named_with_the_answer(tmp_path):
    source = write_sums(tmp_path / "a.jsonl")
    sums = ENVIRONMENTS.builtins["prompts"](source=source, check=lambda answer: int(answer) > 0)
    with pytest.raises(InputError, match=r"failed on the answer 'two' to .* ValueError"):
        play(sums, lambda _: Reply("two"))


def test_columns_can_be_named_and_no_context_is_dropped_in_silence(tmp_path):
    tickets = tmp_path / "tickets.csv"
    tickets.write_text("Ticket,Team\n" + "".join(f"Fault {n},desk\n" for n in range(20)))
    with pytest.raises(InputError, match=r"prompts\(prompt="):
        fedrobust.environment(f"prompts(source='{tickets}')").load()
    named = fedrobust.environment(f"prompts(source='{tickets}', prompt='Ticket', response='Team')")
    assert play(named, lambda _: Reply("desk"))[0].success

    chat = tmp_path / "chat.jsonl"
    messages = [{"role": role, "content": "Hello"} for role in ("system", "user", "assistant")]
    chat.write_text(json.dumps({"messages": messages}))
    with pytest.raises(InputError, match="system prompts or earlier turns"):
        fedrobust.environment(f"prompts(source='{chat}')").load()


def test_a_task_with_no_stored_answers_has_no_expert():
    pytest.importorskip("reasoning_gym")
    assert not fedrobust.environment("reasoning_gym(dataset='graph_color')").has_expert


def test_reasoning_gym_sets_the_task_and_scores_it():
    pytest.importorskip("reasoning_gym")
    words = fedrobust.environment(
        "reasoning_gym(dataset='word_sequence_reversal', options={max_words=3})"
    )

    def reverse(text):
        listed = text.strip().rpartition(": ")[2].split(", ")
        assert len(listed) == 3
        return Reply(", ".join(reversed(listed)))

    (right,), (wrong,) = play(words, reverse), play(words, lambda _: Reply("no"))
    assert (right.reward, wrong.reward) == (1, 0)
    assert find_forgery(right, fedrobust.environment(right.environment)) is None


def test_an_answer_is_never_given_to_a_scorer_that_would_run_it(tmp_path):
    pytest.importorskip("reasoning_gym")
    marker = tmp_path / "ran"
    code = f"open({str(marker)!r}, 'w').close()"
    countdown = fedrobust.environment("reasoning_gym(dataset='countdown')")
    assert play(countdown, lambda _: Reply(code))[0].reward == 0
    assert not marker.exists()
    assert played(countdown, tasks=[0])[0].success


@pytest.mark.parametrize(
    ("spelling", "message"),
    [
        ("prompts", "needs a file"),
        ("reasoning_gym(dataset='chain_sun')", "chain_sum"),
        ("reasoning_gym(options={min_terms=0})", "Check the options"),
        ("reasoning_gym(dataset='propositional_logic')", "stores no answers"),
    ],
)
def test_a_mistake_is_named(spelling, message):
    pytest.importorskip("reasoning_gym")
    with pytest.raises(InputError, match=message):
        fedrobust.environment(spelling).reset()


@pytest.fixture(scope="module")
def counting_server():
    """An OpenEnv server whose task is to add up to a number that follows from the seed."""
    pytest.importorskip("openenv")
    import uvicorn
    from openenv.core.env_server import Action, Environment, Observation, State
    from openenv.core.env_server.http_server import create_fastapi_app

    class Add(Action):
        amount: int

    class Remaining(Observation):
        left: int

    class Counting(Environment):
        SUPPORTS_CONCURRENT_SESSIONS = True
        state = State()

        def reset(self, seed=None, **_):
            self.left = 2 + seed % 3
            return Remaining(left=self.left)

        def step(self, action, **_):
            self.left -= action.amount
            return Remaining(left=self.left, done=self.left <= 0, reward=float(self.left == 0))

    app = create_fastapi_app(Counting, Add, Remaining, max_concurrent_envs=16)
    server = uvicorn.Server(uvicorn.Config(app, log_level="critical"))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        while thread.is_alive() and not server.started:
            time.sleep(0.02)
        yield f"http://127.0.0.1:{listener.getsockname()[1]}"
        server.should_exit = True
        thread.join()


def adding(amount):
    return lambda _: Reply("", [fedrobust.Call("act", {"amount": amount})])


@pytest.mark.slow
def test_an_openenv_server_gives_the_tool_the_results_and_the_reward(counting_server):
    counting = fedrobust.environment(f"openenv(url='{counting_server}', turns=4)")
    assert not counting.has_expert
    assert list(counting.tools()[0]["function"]["parameters"]["properties"]) == ["amount"]
    for trajectory in play(counting, adding(1), tasks=range(4)):
        left = json.loads(trajectory.messages[0]["content"])["left"]
        assert (trajectory.success, len(trajectory.messages)) == (True, 1 + 2 * left)
        assert find_forgery(trajectory, counting) is None
    assert play(counting, adding(9))[0].reward == 0
    refusal = play(counting, adding("many"))[0].messages[2]["content"]
    assert refusal.startswith("Error")
    assert "integer" in refusal


@pytest.mark.slow
def test_an_agent_with_no_expert_runs_to_the_end(counting_server, tiny):
    keys = {"model.name": tiny, "members.count": 2, "rounds": 2, "agent.max_tokens": 8}
    keys |= {"agent.episodes": 4, "agent.test_episodes": 2, "agent.concurrency": 4}
    result = fedrobust.simulate(keys, environments=[f"openenv(url='{counting_server}')"])
    assert result.summary["scenario"]["agent"]["group"] == 4
    assert len(list(result.folder.glob("trajectories/*/version-*.jsonl"))) == 4


def test_a_missing_openenv_server_is_named():
    pytest.importorskip("openenv")
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{closed.getsockname()[1]}"
        with pytest.raises(InputError, match="No OpenEnv server answers"):
            fedrobust.environment(f"openenv(url='{url}')").reset()
