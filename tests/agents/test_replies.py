import pytest
from trl.chat_template_utils import add_response_schema

from benchmarks.data.chat_templates import templates, tokenizer_for
from fedrobust.agents.environments.tools import Call, tool
from fedrobust.agents.replies import parse_local_reply, parse_reply
from fedrobust.data.samples import Sample, tool_call, turn
from fedrobust.data.tokens import Encoder

CODE = "    if a < b:\n        say('hi', \"x\")\n"
XML = "<tool_call><function=a><parameter=x>1</parameter></function></tool_call>"


@tool
def edit(_, path: str, text: str, line: int, tags: list[str]):
    """Edit a file."""


def read_back(tokenizer, text, count):
    """The calls that were written through the tokenizer's template, and those that are read."""
    arguments = {"path": "007", "text": text, "line": 3, "tags": ["a", "b"]}
    calls = [tool_call("edit", arguments, f"c0000000{index}") for index in range(count)]
    messages = [turn("user", "Q"), turn("assistant", "Look.") | {"tool_calls": calls}]
    encoder, tools = Encoder(tokenizer), [edit.tool.schema()]
    tokens = encoder.encode(Sample(messages, tools))
    assert tokens.ids[-1] in encoder.stop_tokens
    generated = tokenizer.decode(tokens.ids[tokens.answer_start : -1])
    reply = parse_local_reply(generated, tokens.ids[: tokens.answer_start], encoder, tools)
    return [Call("edit", arguments)] * count, list(reply.calls)


@pytest.mark.parametrize(
    ("template", "text", "count"),
    [
        *((name, CODE, 1) for name in ("llama3_1", "gptoss", "deepseekv3", "smollm2")),
        *((name, CODE, 2) for name in ("qwen3", "qwen3_5_think", "qwen3_coder", "nemotron_3_nano")),
        *((name, CODE, 2) for name in ("glm4moe", "glm5", "gemma4", "mistral_medium_3_5")),
        ("lfm2_2_5_v4", CODE, 2),
        ("lfm2_2_5", "a, b(c)", 2),
        ("qwen3", XML.removesuffix("</tool_call>"), 1),
    ],
    ids=lambda value: str(value)[:20],
)
def test_an_agent_reads_the_calls_that_it_was_trained_to_write(template, text, count):
    written, read = read_back(tokenizer_for(templates()[template]), text, count)
    assert read == written


def test_a_tokenizers_own_response_template_comes_first():
    tokenizer = tokenizer_for(templates()["qwen3_5_think"])
    written, read = read_back(add_response_schema(tokenizer), " padded ", 1)
    assert read == [Call("edit", written[0].arguments | {"text": "padded"})]


@pytest.mark.parametrize(
    ("text", "names"),
    [
        (
            'Hm. <tool_call>\n{"name": "a", "arguments": {}}\n</tool_call><tool_call>{"name": "b"}',
            "ab",
        ),
        ('{"name": "a", "parameters": {"x": 1}}', "a"),
        ("Done.", ""),
        ('<tool_call>{"name": "a", "arguments": {"x": "\\ud800"}}', "a"),
        ("<tool_call>" + "[" * 100_000, ["unreadable_call"]),
        (XML + XML.partition("</parameter>")[0], "a"),
        (XML.partition("</parameter>")[0], ["unreadable_call"]),
        ("<|tool_call_start|>[a(x=)]<|tool_call_end|>", ["unreadable_call"]),
        (f"<think>Or {XML}?</think><tool_call>b</tool_call>", "b"),
        (f"Or {XML}?</think><tool_call>b</tool_call>", "b"),
        (XML.replace("1", "</think>"), "a"),
        ('{"name": "a", "parameters": {"x": "</think>"}}', "a"),
        ("<|tool_call_start|>[a(), b()]<|tool_call_end|>" * 2, "abab"),
    ],
    ids=lambda value: ascii(value)[:24],
)
def test_calls_are_read_from_a_models_text(text, names):
    assert [call.name for call in parse_reply(text).calls] == list(names)
