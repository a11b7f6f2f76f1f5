import numpy as np
import pytest
import torch
import transformers

from fedrobust.data.samples import Sample
from fedrobust.data.tokens import Tokens
from fedrobust.training import decoding, generation
from fedrobust.training.evaluation import graded_answers, scoring_notes
from fedrobust.training.generation import Generated, generate_answers, generate_turns
from fedrobust.training.learner import Learner
from fedrobust.training.row_attention import _attention_to_narrow_cache
from fedrobust.training.settings import LoraSettings, ModelSettings, TrainSettings
from fedrobust.training.streams import Stream
from fedrobust.training.turns import Turn
from tests.training.test_learner import SIZES, learner_of
from tests.training.test_published_models import RECURRENT, random_model

MAX_NEW_TOKENS = 14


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


def set_idle_features(monkeypatch, features):
    """With 0, decoding makes no guesses."""
    limits = decoding._CPU_LIMITS._replace(idle_features=features)
    monkeypatch.setattr(decoding, "_CPU_LIMITS", limits)
    monkeypatch.setattr(decoding, "_GPU_LIMITS", limits)


@pytest.fixture(params=[0, 1 << 20], ids=["no guesses", "guesses"])
def _guessing(request, monkeypatch):
    set_idle_features(monkeypatch, request.param)


def plainly(learner, prompt, temperature, seed):
    """One token at a time, with no cache."""
    ids, rng = list(prompt), np.random.default_rng(seed)
    for _ in range(MAX_NEW_TOKENS):
        with torch.no_grad():
            logits = learner.model(torch.tensor([ids])).logits[0, -1].double()
        token = int(logits.argmax())
        if temperature:
            token = int(((logits / temperature).softmax(0).cumsum(0) <= rng.random()).sum())
        if token in learner.encoder.stop_tokens:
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
        said = generate_turns(
            learner, learner.counting, prompts, streams, MAX_NEW_TOKENS, temperature
        )
        expected = [plainly(learner, own, temperature, seed) for seed, own in enumerate(prompts)]
        assert said == learner.encoder.tokenizer.batch_decode(expected)
        assert len(set(map(len, expected))) > 1, "rows must leave the batch at different times"
        prompts = [(*a, *b, *a[turn:]) for a, b in zip(prompts, expected, strict=True)]
        prompts[turn] = (*opening, 60, *prompts[turn][-5:])  # as when a window is cut
        streams[-1] = Stream()


@pytest.mark.usefixtures("_guessing")
def test_a_batch_is_filled_again_as_turns_end(learner, monkeypatch):
    monkeypatch.setattr(decoding, "_MAX_BATCH_ROWS", 4)
    prompts = [tuple(range(50 + n % 3, 60 - n)) for n in range(8)]
    limits = [MAX_NEW_TOKENS, 1, 1, 1] * 2
    stops = learner.encoder.stop_tokens
    turns = [Turn(row, Stream(), limit, stops) for row, limit in zip(prompts, limits, strict=True)]
    batches = []
    decode_batch = decoding._decode_batch

    def record(learner, batch, **options):
        batches.append([bool(turn.tokens) for turn in batch.turns])
        decode_batch(learner, batch, **options)

    monkeypatch.setattr(decoding, "_decode_batch", record)
    learner.load_adapter(learner.counting)
    decoding.decode(learner, turns)
    assert batches[:2] == [[False] * 4, [True, False, False, False]]
    for turn, limit in zip(turns, limits, strict=True):
        expected = plainly(learner, turn.prompt, temperature=0, seed=0)[:limit]
        assert [token for token in turn.tokens if token not in stops] == expected


@pytest.mark.parametrize("offset", [0, 30], ids=["usual scores", "huge scores"])
def test_attention_to_a_bf16_cache_is_close_to_exact(offset):
    torch.manual_seed(0)
    query = (torch.randn(4, 6, 1, 64) + offset / 10).bfloat16().float()
    key = (torch.randn(4, 2, 50, 64) / 3 + offset).bfloat16()
    value = torch.randn(4, 2, 50, 64).bfloat16()
    mask = torch.rand(4, 1, 1, 50) < 0.7
    output, _ = _attention_to_narrow_cache(None, query, key, value, mask)
    exact = torch.nn.functional.scaled_dot_product_attention(
        query.double(), key.double(), value.double(), mask, enable_gqa=True
    )
    assert (output - exact.transpose(1, 2)).norm() < 0.02 * exact.norm()


def test_mixed_precision_generates_what_float32_finds_likely(tiny, tmp_path):
    sizes = SIZES | {"hidden_size": 288, "intermediate_size": 512, "num_key_value_heads": 2}
    learner = learner_of(random_model("llama", tiny, tmp_path, **sizes))
    with learner.forward.linears.mixed_precision():
        if learner.forward.cache_dtype != torch.bfloat16:
            pytest.skip("This processor does not multiply bf16.")
    turns = [Turn(tuple(range(50, 53 + n)), Stream(), 8, stops=()) for n in range(20)]
    decoding.decode(learner, turns)
    for turn in turns:
        with torch.no_grad():
            logits = learner.model(torch.tensor([turn.context[:-1]])).logits[0, -8:]
        chosen = logits[range(8), turn.tokens]
        assert (logits.amax(dim=1) - chosen).max() < 0.1 * logits.std()


def test_a_turn_that_repeats_its_prompt_takes_fewer_passes(learner, monkeypatch):
    prompt = (*range(50, 58),) * 2
    passes = []
    for idle in (0, 1 << 20):
        set_idle_features(monkeypatch, idle)
        passes.append(0)

        def count(*_):
            passes[-1] += 1

        with learner.model.register_forward_hook(count):
            generate_turns(learner, learner.counting, [prompt], [Stream()], MAX_NEW_TOKENS)
    assert 2 * passes[1] < passes[0]


WINDOW = {"num_key_value_heads": 2, "head_dim": 8, "sliding_window": 6, "initializer_range": 0.3}
WINDOWED = {
    "mistral": SIZES | WINDOW,
    "gemma2": SIZES | WINDOW,
    "gemma3_text": SIZES | WINDOW | {"layer_types": ["sliding_attention", "full_attention"] * 2},
    "llama4_text": SIZES | WINDOW | {"attention_chunk_size": 6, "intermediate_size_mlp": 48},
}
WINDOWED["gemma3_text"]["num_hidden_layers"] = 4
WINDOWED["llama4_text"] |= {"num_local_experts": 2, "sliding_window": None}


@pytest.mark.parametrize("kind", [*WINDOWED, *RECURRENT])
def test_models_with_windows_or_recurrent_layers_answer_in_batches(kind, tiny, tmp_path):
    sizes = (WINDOWED | RECURRENT)[kind]
    learner = learner_of(random_model(kind, tiny, tmp_path, **sizes))
    learner.encoder.stop_tokens = set()
    lengths = [3, 20, 9] * 3
    prompts = [tuple(range(50 + row, 50 + row + length)) for row, length in enumerate(lengths)]
    learner.forward.ignores_left_padding  # noqa: B018 (its trial's passes are not counted)
    passes = []
    with learner.model.register_forward_hook(lambda *_: passes.append(1)):
        streams = [Stream() for _ in prompts]
        texts = generate_turns(learner, learner.base, prompts, streams, MAX_NEW_TOKENS)
    expected = [plainly(learner, prompt, temperature=0, seed=0) for prompt in prompts]
    assert texts == learner.encoder.tokenizer.batch_decode(expected)
    # Padding would reach the state of RecurrentGemma, so only prompts of one length share a batch.
    batches = 3 if kind == "recurrent_gemma" else 1
    assert len(passes) <= batches * MAX_NEW_TOKENS + 2


def test_a_batch_that_runs_out_of_memory_begins_again_and_draws_the_same(learner, monkeypatch):
    prompts = [tuple(range(50 + n, 50 + 2 * n)) for n in (1, 9, 3, 6, 7)]
    streams = [Stream(rng=np.random.default_rng(seed)) for seed in range(len(prompts))]
    monkeypatch.setattr(learner.budget, "ceiling_bytes", 1e7)  # and put back afterwards

    def refuse_late_in_a_large_batch(_module, args, kwargs):
        if len(args[0]) > 2 and kwargs["position_ids"].max() > 10:
            raise torch.OutOfMemoryError

    with learner.model.register_forward_pre_hook(refuse_late_in_a_large_batch, with_kwargs=True):
        texts = generate_turns(learner, learner.counting, prompts, streams, MAX_NEW_TOKENS, 0.3)
    expected = [plainly(learner, prompt, 0.3, seed) for seed, prompt in enumerate(prompts)]
    assert texts == learner.encoder.tokenizer.batch_decode(expected)
    assert learner.budget.ceiling_bytes < 1e7


QUESTION = "Where is a rake?"
CIRCLE = "one two three four "


@pytest.fixture(scope="module")
def talker(tiny):
    """Its training window is 32 tokens. It answers one question, and never stops on the other."""
    settings = ModelSettings(name=tiny, max_length=32)
    learner = Learner(settings, LoraSettings(rank=32, modules=["all-linear"]))
    short, endless = (
        learner.encoder.encode(Sample.of(*pair))
        for pair in [(QUESTION, "here"), ("Go", CIRCLE * 9)]
    )
    endless = Tokens(endless.ids[:-1], endless.trained[:-1])
    learner.talking = learner.train(
        learner.initial(0), [[short, endless]] * 60, TrainSettings(learning_rate=3e-3)
    )
    return learner


def tokens_in(learner, text):
    return len(learner.encoder.tokenizer.encode(text, add_special_tokens=False))


@pytest.mark.usefixtures("_guessing")
@pytest.mark.parametrize("first_steps", [1, 7, 256])
def test_an_answer_outgrows_the_training_window_and_says_if_it_ended(
    talker, monkeypatch, first_steps
):
    monkeypatch.setattr(decoding, "_FIRST_STEPS", first_steps)
    asked = [Sample.of("Go", "?"), Sample.of(QUESTION, "?")]
    endless, short = generate_answers(talker, talker.talking, asked, 60)
    assert short == Generated("here", ended=True)
    whole = talker.encoder.encode(Sample.of("Go", CIRCLE * 9))
    expected = talker.encoder.tokenizer.decode(whole.ids[whole.answer_start :][:60])
    assert endless == Generated(expected, ended=False)


def test_the_limit_counts_the_end_token(talker):
    asked, length = [Sample.of(QUESTION, "?")], tokens_in(talker, "here")
    for limit, ended in [(length, False), (length + 1, True)]:
        assert generate_answers(talker, talker.talking, asked, limit) == [Generated("here", ended)]


@pytest.mark.parametrize("family", ["gpt2", "gpt_neo", "opt"])
def test_each_answer_stops_where_it_fills_a_context_of_learnt_positions(tiny, tmp_path, family):
    tokenizer = transformers.AutoTokenizer.from_pretrained(tiny)
    shape = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
    shape |= {"attention_types": [[["global"], 2]]} if family == "gpt_neo" else {}
    config = transformers.AutoConfig.for_model(
        family, vocab_size=len(tokenizer), max_position_embeddings=64, **shape
    )
    torch.manual_seed(0)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    learner = Learner(ModelSettings(name=str(tmp_path)), LoraSettings())
    learner.encoder.stop_tokens = set()
    asked = [Sample.of("x" * count, "?") for count in (1, 40, 300)]
    answers = generate_answers(learner, learner.base, asked, 10**9)
    prompts = [generation.answer_prompt(learner, sample, 10**9) for sample in asked]
    assert len(prompts[1]) == learner.encoder.encode(asked[1]).answer_start, "it fits, so is whole"
    assert len(prompts[2]) == 31, "it leaves half of the context"
    for prompt, answer in zip(prompts, answers, strict=True):
        ids = list(prompt)
        while len(ids) < 64:
            ids.append(int(learner.model(torch.tensor([ids])).logits[0, -1].argmax()))
        assert answer == Generated(tokenizer.decode(ids[len(prompt) :]), ended=False)


def test_a_long_answer_is_scored_whole_and_a_note_says_what_cannot_be(talker, monkeypatch):
    rows = [Sample.of("Go", CIRCLE * 6)]
    assert tokens_in(talker, rows[0].answer) > talker.max_length
    (answer,), _ = graded_answers(talker, talker.talking, rows, "token_f1")
    assert answer.startswith(rows[0].answer)
    assert scoring_notes(talker, rows) == []
    (note,) = scoring_notes(talker, [*rows, Sample.of(CIRCLE * 6, "here")])
    assert "In 1 scored row(s), the prompt loses its middle to fit model.max_length" in note
    monkeypatch.setattr(talker, "context_length", 40)
    (note,) = scoring_notes(talker, [*rows, Sample.of(QUESTION, "here")])
    assert "In 1 scored row(s), the expected answer does not fit the model's context of 40" in note
