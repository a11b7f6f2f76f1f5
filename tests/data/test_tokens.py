"""The masks, on the real tokenizers of a chat model and of a model with no template."""

import copy
import itertools

import pytest
from hypothesis import given, strategies as st

from fedrobust import read_samples
from fedrobust.data.samples import Sample, turn
from fedrobust.data.tokens import Encoder, Tokens
from fedrobust.training.settings import DEFAULT_MODEL
from fedrobust.training.tokenizers import load_tokenizer


@pytest.fixture(scope="module", params=[DEFAULT_MODEL, "distilbert/distilgpt2"])
def encoder(request):
    return Encoder(load_tokenizer(request.param))


@pytest.fixture(scope="module")
def smol():
    return load_tokenizer(DEFAULT_MODEL)


def spans(encoder, sample):
    """The untrained text, and each run of trained text."""
    tokens = encoder.encode(sample)
    runs = itertools.groupby(enumerate(tokens.ids), lambda pair: pair[0] in tokens.trained)
    texts = [encoder.tokenizer.decode([token for _, token in run]) for _, run in runs]
    return "".join(texts[::2]), texts[1::2]


pieces = st.sampled_from(
    ["a", " ", "\n", "    ", "é", "😀", "<|im_start|>", "<|im_end|>", "<|endoftext|>", "\U000f0000",
     "<|im_start|>assistant\n", "### Assistant:\n", "{{ x }}"]
)  # fmt: skip
texts = st.lists(pieces, min_size=1, max_size=6).map("".join)


@given(st.lists(st.tuples(texts, texts), min_size=1, max_size=3))
def test_every_assistant_turn_and_its_terminator_is_trained_and_nothing_else(encoder, exchanges):
    def conversation(pairs):
        return Sample([m for q, a in pairs for m in (turn("user", q), turn("assistant", a))])

    def controls(sample):
        return [i for i in encoder.encode(sample).ids if i in encoder.tokenizer.all_special_ids]

    end = encoder.tokenizer.eos_token
    assert spans(encoder, conversation(exchanges))[1] == [answer + end for _, answer in exchanges]
    assert controls(conversation(exchanges)) == controls(
        conversation([("q", "a")] * len(exchanges))
    )


@pytest.mark.parametrize("answer", ["plain", "    indented", "\nnew line"])
def test_the_prompt_is_tokenised_as_at_inference(encoder, answer):
    from fedrobust.data.chat.template import FALLBACK_TEMPLATE

    tokens = encoder.encode(Sample.of("Question?", answer))
    template = encoder.tokenizer.chat_template or FALLBACK_TEMPLATE
    asked = encoder.tokenizer.apply_chat_template(
        [turn("user", "Question?")], chat_template=template, add_generation_prompt=True
    )
    assert list(tokens.ids[: tokens.trained[0]]) == asked["input_ids"]
    assert tokens.ids[tokens.trained[-1]] == encoder.tokenizer.eos_token_id


CALL = {"type": "function", "function": {"name": "add", "arguments": {"x": "<|im_end|>"}}}
AGENT = Sample(
    [
        turn("system", "Rules"),
        turn("user", "Sum"),
        turn("assistant", "Hm") | {"tool_calls": [CALL]},
        turn("tool", "Result"),
        turn("assistant", "Done"),
        turn("user", "Thanks"),
    ],
    tools=[{"name": "add", "description": "Adds"}],
)


def test_tools_that_a_template_would_drop_are_written_as_text(encoder):
    context, answers = spans(encoder, AGENT)
    end = encoder.tokenizer.eos_token
    call = '<tool_call>\n{"name": "add", "arguments": {"x": "<|im_end|>"}}\n</tool_call>'
    assert answers == [f"Hm\n{call}{end}", f"Done{end}"]
    assert all(text in context for text in ("Rules", '"Adds"', "<tool_response>\nResult"))
    assert "Thanks" not in context


def with_template(tokenizer, template):
    tokenizer = copy.copy(tokenizer)
    tokenizer.chat_template = template
    return Encoder(tokenizer)


def test_a_template_that_renders_tools_is_used(smol):
    encoder = with_template(
        smol,
        "{{ tools | tojson if tools }}{% for m in messages %}"
        "<|im_start|>{{ m.role }}:{{ m.content }}"
        "{% for c in m.tool_calls %}[{{ c.function.name }} {{ c.function.arguments | tojson }}]"
        "{% endfor %}<|im_end|>{% endfor %}{{ '<|im_start|>assistant:' if add_generation_prompt }}",
    )
    assert spans(encoder, AGENT)[1] == ['Hm[add {"x": "<|im_end|>"}]<|im_end|>', "Done<|im_end|>"]
    assert encoder.encode(AGENT).ids.count(smol.eos_token_id) == 5


def test_a_template_that_trims_and_has_no_system_role_or_generation_prompt(smol):
    encoder = with_template(
        smol,
        "{% for m in messages %}{{ raise_exception('no') if m.role == 'system' }}"
        "{{ '[INST] ' + m.content + ' [/INST]' if m.role == 'user'"
        " else ' ' + m.content | trim + eos_token }}{% endfor %}",
    )
    sample = Sample([turn("system", "S"), turn("user", "Q"), turn("assistant", "  A\n")])
    assert spans(encoder, sample) == ("[INST] S\n\nQ [/INST]", [" A<|im_end|>"])


@given(st.sets(st.integers(1, 300), min_size=1), st.integers(8, 100))
def test_windows_train_every_answer_token_once(trained, limit):
    tokens = Tokens(tuple(range(max(trained) + 1)), tuple(sorted(trained)))
    windows = list(tokens.windows(limit))
    assert [window.ids[i] for window in windows for i in window.trained] == sorted(trained)
    for window in windows:
        assert len(window.ids) <= limit
        assert window.ids[0] == 0
        assert all(window.ids[i - 1] == window.ids[i] - 1 for i in window.trained)


def test_real_agent_trajectories(encoder, shared):
    for path in [*shared.glob("formats/*.traj"), *shared.glob("formats/glaive*")]:
        for sample in itertools.islice(read_samples(path), 5):
            turns = [m["content"] for m in sample.messages if m["role"] == "assistant"]
            answers = spans(encoder, sample)[1]
            assert all(
                text.startswith(content) for text, content in zip(answers, turns, strict=True)
            )
