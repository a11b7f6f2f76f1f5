import numpy as np
import pytest
import torch

from fedrobust.data.tokens import Tokens
from fedrobust.training import generation
from fedrobust.training.generation import continued
from fedrobust.training.learner import Learner
from fedrobust.training.settings import LoraSettings, ModelSettings, TrainSettings
from fedrobust.training.streams import Stream

MOST = 14


@pytest.fixture(scope="module")
def learner(tiny):
    """It has learnt to count in a circle, and to stop after 70."""
    learner = Learner(ModelSettings(name=tiny), LoraSettings(rank=32, modules=["all-linear"]))
    runs = [(*range(50, 58),) * 3, (*range(58, 71), learner.encoder.tokenizer.eos_token_id)]
    rows = [Tokens(ids, tuple(range(1, len(ids)))) for ids in runs]
    learner.counting = learner.train(
        learner.initial(0), [rows] * 40, TrainSettings(learning_rate=3e-3)
    )
    return learner


@pytest.fixture(params=[0, 1 << 20], ids=["no guesses", "guesses"])
def _guessing(request, monkeypatch):
    monkeypatch.setattr(generation, "_IDLE_FEATURES", (request.param,) * 2)


def plainly(learner, prompt, temperature, seed):
    """One token at a time, with no cache."""
    ids, rng = list(prompt), np.random.default_rng(seed)
    for _ in range(MOST):
        with torch.no_grad():
            logits = learner.model(torch.tensor([ids])).logits[0, -1].double()
        token = int(logits.argmax())
        if temperature:
            token = int(((logits / temperature).softmax(0).cumsum(0) <= rng.random()).sum())
        if token in learner.encoder.stops:
            break
        ids.append(token)
    return ids[len(prompt) :]


@pytest.mark.usefixtures("_guessing")
@pytest.mark.parametrize("temperature", [0, 0.3])
@pytest.mark.parametrize("opening", [(), (40, 41, 42)])
def test_turns_in_a_batch_are_those_of_plain_decoding(learner, temperature, opening):
    prompts = [(*opening, *range(50 + n, 50 + 2 * n)) for n in (1, 9, 3, 6, 7)]
    streams = [Stream() for _ in prompts]
    for turn in range(3):
        for seed, each in enumerate(streams):
            each.rng = np.random.default_rng(seed)
        said = continued(learner, learner.counting, prompts, streams, MOST, temperature)
        expected = [plainly(learner, own, temperature, seed) for seed, own in enumerate(prompts)]
        assert said == learner.encoder.tokenizer.batch_decode(expected)
        assert len(set(map(len, expected))) > 1, "rows must leave the batch at different times"
        prompts = [(*a, *b, *a[turn:]) for a, b in zip(prompts, expected, strict=True)]
        prompts[turn] = (*opening, 60, *prompts[turn][-5:])  # as when a window is cut
        streams[-1] = Stream()


def test_a_turn_that_repeats_its_prompt_takes_fewer_passes(learner, monkeypatch):
    prompt = (*range(50, 58),) * 2
    passes = []
    for idle in (0, 1 << 20):
        monkeypatch.setattr(generation, "_IDLE_FEATURES", (idle, idle))
        passes.append(0)

        def count(*_):
            passes[-1] += 1

        with learner.model.register_forward_hook(count):
            continued(learner, learner.counting, [prompt], [Stream()], MOST)
    assert 2 * passes[1] < passes[0]
