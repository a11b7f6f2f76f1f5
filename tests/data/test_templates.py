"""The masks under real chat templates, and under small ones with habits that real ones have."""

import pytest

from benchmarks.data.chat_templates import SAMPLES, spans, templates, tokenizer_for, verdicts
from fedrobust import InputError
from fedrobust.data.samples import Sample, turn
from fedrobust.data.tokens import Encoder

REAL = templates()
QUESTION = turn("user", "Q")
CALLED = SAMPLES["tools"][0]


def encoder_of(template):
    return Encoder(tokenizer_for(REAL.get(template, template)))


def trained_texts(template, *turns):
    return spans(encoder_of(template), Sample([QUESTION, *turns]))[1]


@pytest.mark.slow
def test_every_real_template_trains_the_right_tokens():
    assert len(REAL) >= 25
    faults = []
    for name, template in REAL.items():
        for verdict in verdicts(template).values():
            if "right" not in verdict:
                faults.append((name, verdict))
    assert faults == []


@pytest.mark.parametrize(
    "reasoned",
    [
        turn("assistant", "A") | {"reasoning_content": "R"},
        turn("assistant", "<think>\nR\n</think>\n\nA"),
    ],
    ids=["field", "tags"],
)
@pytest.mark.parametrize(
    ("template", "expected"),
    [
        ("deepseek_r1_distill", "R\n</think>\n\nA<\uff5cend▁of▁sentence\uff5c>"),
        ("qwen3", "<think>\nR\n</think>\n\nA<|im_end|>"),
        ("qwen3_thinking_2507", "R\n</think>\n\nA<|im_end|>"),
        ("qwen3_5_nothink", "R\n</think>\n\nA<|im_end|>"),
        ("glm4_7", "R</think>A<|user|>"),
        ("nemotron_3_nano", "R\n</think>\nA<|im_end|>"),
        (
            "gptoss",
            "<|channel|>analysis<|message|>R<|end|><|start|>assistant<|channel|>final<|message|>A"
            "<|return|>",
        ),
    ],
)
def test_reasoning_is_trained_from_where_the_generation_prompt_stops(template, expected, reasoned):
    assert trained_texts(template, reasoned) == [expected]
    chat = encoder_of(template).chat
    assert chat.answer_in(expected.removesuffix(chat.framing.text_end)) == "A"


def test_reasoning_that_a_template_drops_is_noted(cli, tmp_path):
    tokenizer_for(REAL["llama3"]).save_pretrained(tmp_path / "model")
    row = Sample([QUESTION, turn("assistant", "A") | {"reasoning_content": "R"}])
    (tmp_path / "rows.jsonl").write_text(row.to_json())
    found = cli("data", "check", tmp_path / "rows.jsonl", "--model", tmp_path / "model", "--json")
    assert "does not render the reasoning, so in 1 sample(s)" in found.json["notes"][0]


def test_tags_inside_an_answer_do_not_cut_it():
    answer = "<think>R</think>Close it with </think>, as in A"
    assert trained_texts("deepseek_r1_distill", turn("assistant", answer))[0].startswith(answer[7:])
    assert trained_texts("gemma4", turn("assistant", answer[16:])) == [f"{answer[16:]}<turn|>"]


def test_a_hybrid_model_thinks_on_both_sides_of_a_pair_or_neither():
    reasoned = turn("assistant", "A") | {"reasoning_content": "R"}
    pair = Sample([QUESTION, turn("assistant", "B")], rejected=[QUESTION, reasoned])
    chosen = encoder_of("qwen3_5_nothink").encode_preference(pair, 512)
    rejected = chosen.rejected
    assert chosen.ids[: chosen.trained[0]] == rejected.ids[: rejected.trained[0]]


@pytest.mark.parametrize("template", ["gptoss", "olmo3_instruct", "glm4_7", "smollm2"])
def test_a_turn_with_no_weight_stays_as_context(template):
    turns = [turn("assistant", text) for text in ("One", "Two", "Three")]
    sample = Sample([QUESTION, turns[0], QUESTION, turns[1] | {"weight": 0}, QUESTION, turns[2]])
    read, trained = spans(encoder_of(template), sample)
    assert ["One" in trained[0], "Three" in trained[1], len(trained)] == [True, True, 2]
    assert "Two" in "".join(read)


STRICT = (
    "{% for m in messages %}{% if m.role == 'user' %}"
    "{{ '[TOOLS]' + tools | map(attribute='function') | list | tojson if tools and loop.first }}"
    "{{ '[INST]' + m.content + '[/INST]' }}{% elif m.tool_calls %}[CALLS]"
    "{% for c in m.tool_calls %}{{ raise_exception('id') if c.id | length != 9 }}"
    "{{ c.function | tojson + c.id }}{% endfor %}</s>{% elif m.role == 'tool' %}"
    "{{ '[RESULT]' + m.content + ' for ' + m.tool_call_id + '[/RESULT]' }}"
    "{% else %}{{ m.content }}</s>{% endif %}{% endfor %}"
)
"""Like Mistral-Nemo's: no generation prompt, ids of nine characters, no text beside a call."""


@pytest.mark.parametrize(
    ("template", "call"),
    [
        ("llama3_1", '{"name": "weather", "parameters": {"city": "SAID-Oslo"}}<|eot_id|>'),
        (
            "gptoss",
            ' to=functions.weather<|channel|>commentary json<|message|>{"city": "SAID-Oslo"}'
            "<|call|>",
        ),
        (
            "gemma4",
            '<|tool_call>call:weather{city:<|"|>SAID-Oslo<|"|>}<tool_call|><|tool_response>',
        ),
        (STRICT, '[CALLS]{"name": "weather", "arguments": {"city": "SAID-Oslo"}}c00000000</s>'),
    ],
    ids=["llama", "gpt-oss", "gemma", "strict"],
)
def test_a_models_own_tool_format_is_used(template, call):
    assert spans(encoder_of(template), CALLED)[1][0] == call
    assert verdicts(REAL.get(template, template))["tools"] == "right, own"


def test_text_that_a_template_drops_beside_a_call_is_noted():
    messages = [QUESTION, CALLED.messages[1] | {"content": "Let me look."}]
    assert encoder_of(STRICT).encode(Sample(messages)).left_out == {"the text beside a tool call"}


@pytest.mark.parametrize(
    "body",
    [
        "{{ m.content if m.role == 'user' }}</s>",
        "{{ m.content if loop.last }}</s>",
        "{{ m.content }}{{ messages[0].content }}</s>",
        "{{ m.content }}</s>{{ m.content }}</s>",
    ],
    ids=["no answers", "no history", "a question in the answer", "answers twice"],
)
def test_a_template_whose_mask_would_be_wrong_is_refused(body):
    with pytest.raises(InputError, match="fails its self-check"):
        encoder_of(f"{{% for m in messages %}}<|turn|>{body}{{% endfor %}}")


def test_a_templates_own_words_do_not_upset_the_self_check():
    template = (
        "Answer each Question.{% for m in messages %}"
        "{{ ('Question: ' if m.role == 'user' else 'Answer: ') + m.content }}</s>{% endfor %}"
        "{{ 'Answer:' if add_generation_prompt }}"
    )
    assert trained_texts(template, turn("assistant", "A")) == [" A</s>"]
