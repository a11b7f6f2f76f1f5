"""Each setting has the effect that its name says."""

import json

import pytest
from transformers.utils import get_json_schema

import fedrobust
from fedrobust import InputError, environment
from fedrobust.agents.environments.tools import BUSY
from fedrobust.training.tokenizers import load_tokenizer
from tests.agents.doors import Door
from tests.environments.playing import begun, played

both = pytest.mark.parametrize("name", ["coding", "research"])


def tasks(spec, count=40, **options):
    """Each task's shape, and all that it holds."""
    env, found = environment(spec), []
    for task in range(count):
        goal = env.reset(task, **options)
        contents = env.challenge.files if spec[0] == "c" else env.collection.documents
        found.append((tuple(env.shapes), repr((goal, contents))))
    return found


def distinct(found):
    return [len(set(column)) for column in zip(*found, strict=True)]


@both
def test_seed_volume_and_diversity(name):
    assert tasks(name) == tasks(name)
    assert not {text for _, text in tasks(name)} & {text for _, text in tasks(f"{name}(seed=1)")}
    kinds, texts = distinct(tasks(name))
    assert kinds > 10
    assert texts == 40
    assert distinct(tasks(f"{name}(volume=7)"))[1] == 7
    assert distinct(tasks(f"{name}(diversity=1)")) == [1, 40]
    assert distinct(tasks(f"{name}(volume=1, diversity=1)", held_out=True))[1] == 40


@both
@pytest.mark.parametrize("difficulty", [1, 2])
def test_held_out_tasks_have_shapes_that_training_never_has(name, difficulty):
    seen, unseen = (
        {
            shape
            for shapes, _ in tasks(f"{name}(length=3)", 60, difficulty=difficulty, held_out=side)
            for shape in shapes
        }
        for side in (False, True)
    )
    assert (seen & unseen, len(unseen) > 4) == (set(), True)


@both
def test_difficulty_and_length(name):
    easy, hard, long = (
        played(f"{name}({options})", tasks=[0])[0] for options in ("", "difficulty=4", "length=4")
    )
    assert 3 == len(easy.calls) < len(hard.calls)
    assert (len(easy.rewards), len(long.rewards), long.success) == (1, 4, True)


@pytest.mark.parametrize(
    ("spec", "word"),
    [
        ("coding(domain='weather')", "storm"),
        ("coding(layouts=3)", "src/core/"),
        ("research(domain='ships')", "captain"),
        ("research(layouts=2)", "owner: "),
    ],
)
def test_domain_and_layouts(spec, word):
    assert (word in str(tasks(spec)), word in str(tasks(spec.partition("(")[0]))) == (True, False)


def test_tools_on_offer():
    (done,) = played("research(difficulty=2, offer=['read', 'answer'])", tasks=[0])
    assert ({call["name"] for call in done.calls}, done.success) == ({"read", "answer"}, True)
    assert [schema["function"]["name"] for schema in done.tools] == ["read", "answer"]
    assert "no tool 'search'" in begun("coding(offer=['edit'])").step("search", {"text": "x"})
    with pytest.raises(InputError, match="without 'edit'"):
        environment("coding(offer=['read'])")


def test_an_expert_recovers_from_flaky_tools():
    done = played("research(flakiness=0.5)", tasks=range(40))
    results = [
        m["content"] for trajectory in done for m in trajectory.messages if m["role"] == "tool"
    ]
    assert 0.4 < results.count(BUSY) / len(results) < 0.6
    assert all(trajectory.success for trajectory in done)


@pytest.mark.parametrize(
    ("feedback", "verdict", "reward"), [("final", "Recorded.", 0), ("subtask", "Right.", 0.5)]
)
def test_feedback(feedback, verdict, reward):
    (done,) = played(f"research(length=2, feedback='{feedback}')", tasks=[0], max_steps=4)
    assert (done.messages[-1]["content"].split()[0], done.reward) == (verdict, reward)
    assert (done.ended, list(done.rewards.values())) == ("out of steps", [1, 0])


@both
def test_a_snapshot_is_json_and_restores_in_another_environment(name):
    env, other = begun(name, 3), environment(name)
    first, second, *rest = env.expert()
    for call in (first, second):
        env.step(call.name, call.arguments)
    other.restore(json.loads(json.dumps(env.snapshot())))
    for call in rest:
        other.step(call.name, call.arguments)
    assert other.reward(other.verify()) == 1


@both
def test_trl_sees_the_tools_and_nothing_else(name):
    shaped, env = fedrobust.trl_factory(name)(), begun(name, 5)
    public = [
        method
        for method in dir(shaped)
        if method[0] != "_" and method not in ("reset", "get_reward")
    ]
    schemas = {method: get_json_schema(getattr(shaped, method))["function"] for method in public}
    assert {
        method: list(schema["parameters"]["properties"]) for method, schema in schemas.items()
    } == {
        schema["function"]["name"]: list(schema["function"]["parameters"]["properties"])
        for schema in env.tools()
    }
    assert (shaped.reset(task=5, prompt=[]), shaped.get_reward()) == (env.goal, 0)
    for call in env.expert():
        getattr(shaped, call.name)(**call.arguments)
    assert shaped.get_reward() == 1


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*(experimental|pin_memory)")
def test_each_group_of_trls_grpo_has_one_task(tiny, tmp_path):
    from datasets import Dataset
    from trl import GRPOConfig, GRPOTrainer

    from benchmarks.data.chat_templates import templates

    tokenizer, tasks = load_tokenizer(tiny), []
    tokenizer.chat_template = templates()["qwen3"]

    class Noted(Door):
        def begin(self, rng):
            tasks.append(self.task)
            return super().begin(rng)

    sizes = {"per_device_train_batch_size": 4, "num_generations": 2, "max_completion_length": 2}
    factory = fedrobust.trl_factory(Noted(offer=["push"]))
    GRPOTrainer(
        str(tiny),
        environment_factory=factory,
        train_dataset=Dataset.from_dict({"task": range(1000)}),
        args=GRPOConfig(tmp_path, max_steps=1, use_cpu=True, save_strategy="no", **sizes),
        processing_class=tokenizer,
    ).train()
    assert tasks[0] == tasks[1] != tasks[2] == tasks[3]
    with pytest.warns(UserWarning, match="no `task` column"):
        factory().reset(prompt=[])


@pytest.mark.parametrize("reward", [7.0, float("nan")])
def test_trl_is_never_given_a_reward_out_of_range(reward):
    class Generous(fedrobust.Environment):
        def begin(self, rng):
            return "Do nothing."

        def verify(self):
            return {"all": reward}

    shaped = fedrobust.trl_factory(Generous())()
    shaped.reset()
    with pytest.raises(fedrobust.InputError, match="from 0 to 1"):
        shaped.get_reward()
