"""What saves memory changes no gradient."""

from dataclasses import replace
from unittest import mock

import pytest
import torch

from fedrobust.errors import InputError
from fedrobust.training import devices
from fedrobust.training.evaluation import Evaluator
from fedrobust.training.settings import TrainSettings
from fedrobust.training.stacked import Job
from tests.training.test_learner import ROWS, learner_of, random_learner, train
from tests.training.test_preferences import LABELLED, PAIRS


@pytest.mark.parametrize("kind", ["llama", "gemma2", "gpt2"])
def test_logits_are_made_in_chunks(kind, tiny, tmp_path, monkeypatch):
    learner, counts = random_learner(kind, tiny, tmp_path, cache_mb=0), []
    evaluator = Evaluator(learner, ROWS)
    score = evaluator.score(whole := train(learner, learning_rate=1e-3))
    monkeypatch.setattr("fedrobust.training.memory.CHUNK_TOKENS", 3)
    head = learner.model.get_output_embeddings()
    head.register_forward_hook(lambda _, __, logits: counts.append(logits.shape[-2]))
    torch.testing.assert_close(train(learner, learning_rate=1e-3), whole, atol=2e-5, rtol=0)
    chunked = evaluator.score(whole)
    assert (chunked.loss, chunked.missed) == (pytest.approx(score.loss), score.missed)
    assert max(counts) == 3


def limited(learner, most):
    """As a GPU is: rows are padded, and a pass over more than ``most`` fails."""

    def check(_, given):
        if len(given[0]) > most and torch.is_grad_enabled():
            raise torch.OutOfMemoryError

    learner.forward.packs = learner.forward.joins = False
    learner.model.get_input_embeddings().register_forward_pre_hook(check)
    return learner


@pytest.mark.parametrize("kind", ["sft", "grpo", "dpo", "kto"])
def test_running_out_of_memory_halves_a_pass_and_keeps_the_batch(tiny, caplog, kind):
    rows, trained = {"dpo": PAIRS, "kto": LABELLED}.get(kind, ROWS)[:14], []
    for learner in (limited(learner_of(tiny), 99), limited(learner_of(tiny), 2)):
        batches = learner.batches(rows, 7, seed=0).take(0, 4)
        if kind == "grpo":
            batches = [[replace(r, advantage=at - 3) for at, r in enumerate(b)] for b in batches]
        settings = TrainSettings(learning_rate=1e-3, accumulation=2)
        trained.append(learner.train(learner.initial(0), batches, settings))
    torch.testing.assert_close(*trained, atol=5e-5, rtol=0)
    assert "Out of memory, so fewer rows" in caplog.messages[-1]


def test_one_row_that_does_not_fit_is_an_error(tiny):
    learner = limited(learner_of(tiny), 0)
    with pytest.raises(InputError, match="Not even one row fits"):
        train(learner)
    assert learner.budget.chunk_tokens == 512, "smaller passes did not help, so none are kept"


def test_smaller_passes_end_once_much_more_memory_is_free(tiny, monkeypatch):
    budget = learner_of(tiny).budget
    budget._devices = {torch.device("mps")}
    monkeypatch.setattr(devices, "free_bytes", lambda _: 1e6)
    work = mock.Mock(side_effect=[RuntimeError("MPS backend out of memory (MPS allocated"), "done"])
    assert budget.retrying(work) == "done"
    budget.measure()
    assert budget.pass_bytes == 5e5
    monkeypatch.setattr(devices, "free_bytes", lambda _: 1e9)
    budget.measure()
    assert budget.pass_bytes == 7.5e8


def test_members_that_do_not_fit_in_one_batch_train_in_several(tiny, caplog):
    learner, settings = learner_of(tiny), TrainSettings(learning_rate=1e-3)
    jobs = [Job(learner.initial(n), learner.batches(ROWS, 4, n).take(0, 2)) for n in range(5)]
    whole = learner.stacked.train(jobs, settings)
    parts = limited(learner, 2).stacked.train(jobs, settings)
    torch.testing.assert_close(parts, whole, atol=2e-5, rtol=0)
    (warning,) = caplog.messages
    assert "Out of memory" in warning
