"""The scorer against plain transformers, however rows are batched and logits are chunked."""

from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
import transformers

from fedrobust.auditing.scorer import LogProbScorer
from fedrobust.data.samples import Sample
from fedrobust.data.tokens import Tokens
from fedrobust.screening.cache import Cache
from fedrobust.screening.probe import Probe
from fedrobust.training import budget, memory
from fedrobust.training.evaluation import Evaluator, token_losses
from fedrobust.training.forward import Forward
from fedrobust.training.scoring import Scorer
from fedrobust.training.settings import Hardware, TrainSettings
from tests.training.test_learner import ARCHITECTURES, ROWS, SIZES, learner_of, train
from tests.training.test_preferences import LABELLED, PAIRS

VOCABULARY = 100
MODELS = ARCHITECTURES | {
    "gemma2": ARCHITECTURES["gemma2"] | {"final_logit_softcapping": 2.0},
    "granite": SIZES | {"logits_scaling": 4.0},
    "cohere": SIZES | {"logit_scale": 0.25},
}


def random_model(kind):
    sizes = MODELS[kind] | {"vocab_size": VOCABULARY, "initializer_range": 0.2}
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **sizes)
    return transformers.AutoModelForCausalLM.from_config(config).eval().requires_grad_(False)


def row_of(length, trained=1):
    return Tokens(tuple(range(1, length + 1)), tuple(range(length - trained, length)))


def random_rows(model):
    """Unsorted rows with a common opening. Each second one ends with its likeliest token."""
    generator = torch.Generator().manual_seed(0)
    rows = []
    for index, length in enumerate([30, 12, 45, 13, 21, 17]):
        ids = [*range(5, 15), *torch.randint(2, 99, (length - 10,), generator=generator).tolist()]
        trained = tuple(range(11, length, 2))
        if index % 2:
            ids[-1] = int(model(torch.tensor([ids[:-1]])).logits[0, -1].argmax())
            trained = (length - 1,)
        rows.append(Tokens(tuple(ids), trained))
    return rows


def plain_logits(model, row):
    return model(torch.tensor([row.ids])).logits[0, torch.tensor(row.trained) - 1]


def record_logit_counts(model):
    counts = []
    head = model.get_output_embeddings()
    head.register_forward_hook(lambda _, __, logits: counts.append(logits.shape[-2]))
    return counts


@pytest.mark.parametrize("kind", MODELS)
def test_scores_are_those_of_plain_transformers_at_any_batch_and_chunk_size(kind, monkeypatch):
    model = random_model(kind)
    rows = random_rows(model)
    logits = [plain_logits(model, row) for row in rows]
    targets = [torch.tensor(row.ids)[list(row.trained)] for row in rows]
    log_probs = [
        row_logits.double().log_softmax(1).gather(1, row_targets[:, None]).sum().item()
        for row_logits, row_targets in zip(logits, targets, strict=True)
    ]
    forward = Forward(model, Hardware(cache_mb=0))
    scorer = Scorer(forward)
    counts = record_logit_counts(model)

    for packs in {forward.packs, False}:
        for pass_tokens, chunk_tokens in [(4096, 512), (4096, 7), (64, 3), (1, 1)]:
            forward.packs = packs
            monkeypatch.setattr(budget, "PASS_TOKENS", pass_tokens)
            monkeypatch.setattr(memory, "CHUNK_TOKENS", chunk_tokens)
            counts.clear()

            scores = scorer.score(rows)
            assert scores.row_log_probs().tolist() == pytest.approx(log_probs, abs=1e-3)
            assert scores.row_is_greedy() == [False, True] * 3
            chunks_by_row = scorer.map_rows(rows, lambda chunk: chunk)
            assert len(chunks_by_row) == len(rows)
            for index, parts in enumerate(chunks_by_row):
                scored_logits = torch.cat([chunk.logits for chunk in parts])
                torch.testing.assert_close(scored_logits, logits[index], atol=1e-4, rtol=0)
                assert torch.equal(torch.cat([chunk.targets for chunk in parts]), targets[index])
            assert max(counts) <= chunk_tokens


def test_a_model_that_cannot_chunk_its_logits_gets_smaller_passes(monkeypatch):
    model = random_model("llama")

    def double_logits(_module, _args, output):
        output.logits = 2 * output.logits

    model.register_forward_hook(double_logits)
    rows = [row_of(length, trained=4) for length in range(10, 17)]
    expected = torch.cat([plain_logits(model, row) for row in rows])
    scorer = Scorer(Forward(model, Hardware(cache_mb=0)))
    counts = record_logit_counts(model)
    monkeypatch.setattr(memory, "CHUNK_TOKENS", 9)

    logits = torch.cat(scorer.map_chunks(rows, lambda chunk: chunk.logits))
    torch.testing.assert_close(logits, expected, atol=1e-4, rtol=0)
    assert counts == [8, 8, 8, 4]


@pytest.mark.parametrize(
    ("joins", "limit", "sizes"),
    [
        (True, 999, [6]),
        (True, 60, [3, 1, 2]),
        (False, 60, [2, 1, 1, 2]),  # padding counts
        (True, 59, [2, 1, 1, 2]),
        (True, 29, [2, 1, 1, 1, 1]),  # so do both sides of the pair
    ],
)
def test_batches_keep_their_order_and_their_limit(joins, limit, sizes):
    pair = replace(row_of(10), rejected=row_of(10))
    rows = [row_of(10), row_of(10), row_of(40), row_of(99), pair, row_of(10)]
    forward = SimpleNamespace(
        budget=None, packs=False, can_chunk_logits=True, can_join=lambda _: joins
    )
    batches = Scorer(forward).batches(rows, limit)
    assert [len(batch) for batch in batches] == sizes
    assert [row for batch in batches for row in batch] == rows


def test_no_rows_get_no_scores(tiny):
    learner = learner_of(tiny)
    assert token_losses(learner, learner.base, []) == []
    log_probs, is_greedy = LogProbScorer(learner).score_rows(learner.base, [])
    assert (log_probs.tolist(), is_greedy) == ([], [])


def test_every_reader_of_a_model_chunks_its_logits_and_gets_the_same(tiny, tmp_path, monkeypatch):
    adapter = train(learner_of(tiny))
    samples = [Sample.of("Say it", "rake " * 60), *ROWS[:5]]
    preferences = [*PAIRS[:3], *LABELLED[:4]]

    def read_everything(learner, cache_folder):
        rows = [window for sample in samples for window in learner.windows(sample)]
        probe = Probe(learner.model, learner.encoder, 64, Cache(cache_folder), learner.forward)
        results = {"spectra": probe.spectra(samples), "surprise": probe.sequence_losses(rows)}
        score = Evaluator(learner, [*samples, *preferences]).score(adapter)
        results["score"] = [score.loss, score.accuracy, *score.missed, *score.preference_agreements]
        results["token losses"] = token_losses(learner, adapter, samples)
        results["audit"] = LogProbScorer(learner).score_rows(adapter, rows)
        batches = learner.batches([*samples[1:], *preferences], 8, seed=0).take(0, 3)
        results["trained"] = learner.train(adapter, batches, TrainSettings(learning_rate=1e-3))
        return results

    usual, small = (learner_of(tiny, max_length=64, cache_mb=0) for _ in range(2))
    for learner in (usual, small):
        learner.load_adapter(learner.base)
    expected = read_everything(usual, tmp_path / "usual")

    monkeypatch.setattr(memory, "CHUNK_TOKENS", 2)
    monkeypatch.setattr(budget, "PASS_TOKENS", 70)
    small.forward.packs = False
    counts = record_logit_counts(small.model)
    torch.testing.assert_close(
        read_everything(small, tmp_path / "small"), expected, atol=3e-4, rtol=0
    )
    assert max(counts) == 2
