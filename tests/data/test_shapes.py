"""Rows with each known set of columns become the same conversation."""

import json

import pytest

from fedrobust import InputError, read_samples


def turns(row):
    return [[(m["role"], m["content"]) for m in sample.messages] for sample in read_samples([row])]


QA = [("user", "Q"), ("assistant", "A")]
CHAT = [{"role": "user", "content": "Q"}, {"role": "assistant", "content": "A"}]


@pytest.mark.parametrize(
    "row",
    [
        {"messages": CHAT},
        {"messages": json.dumps(CHAT)},
        {"messages": [{**m, "content": [{"type": "text", "text": m["content"]}]} for m in CHAT]},
        {"conversations": [{"from": "human", "value": "Q"}, {"from": "gpt", "value": "A"}]},
        {"instruction": "Q", "input": "", "output": "A"},
        {"instruction": "Q", "context": None, "response": "A", "category": "c"},
        {"instruction": "Q", "instances": [{"input": "", "output": "A"}]},
        {"prompt": "Q", "completion": "A"},
        {"prompt": CHAT[:1], "completion": CHAT[1:]},
        {"prompt": "Q", "response": "A", "messages": None},
        {"Question": "Q", "Answer": "A"},
        {"text": "Q", "label": "A"},
        {"prompt": "Q", "canonical_solution": "A", "test": "assert True"},
        {"history": CHAT, "trajectory": [{"action": "ls"}]},
        CHAT,
    ],
)
def test_shapes_are_recognised(row):
    assert turns(row) == [QA]


def test_context_system_history_and_instances_are_all_kept():
    row = {"system": "S", "history": [["Q", "A"]], "instruction": "I", "input": "C", "output": "O"}
    assert turns(row) == [[("system", "S"), *QA, ("user", "I\n\nC"), ("assistant", "O")]]
    instances = [{"input": "1", "output": "x"}, {"input": "2", "output": "y"}]
    assert [t[0][1] for t in turns({"instruction": "I", "instances": instances})] == [
        "I\n\n1",
        "I\n\n2",
    ]


CALL = {"name": "add", "arguments": {"x": 1}}


@pytest.mark.parametrize(
    "turn",
    [
        {"role": "assistant", "content": None, "tool_calls": [{"function": CALL}]},
        {"role": "assistant", "tool_calls": [{"function": {**CALL, "arguments": '{"x": 1}'}}]},
        {"role": "assistant", "function_call": CALL},
        {"from": "function_call", "value": json.dumps(CALL)},
        {"role": "assistant", "content": [{"type": "tool_use", "name": "add", "input": {"x": 1}}]},
    ],
)
def test_tool_calls_come_to_one_form_that_reads_back(turn):
    row = {
        "messages": [CHAT[0], turn, {"role": "tool", "content": 2}],
        "tools": '[{"name": "add"}]',
    }
    (sample,) = read_samples([row])
    call = {
        "role": "assistant",
        "content": "",
        "tool_calls": [{"type": "function", "function": CALL}],
    }
    written = json.loads(sample.to_json())
    assert written == {
        "messages": [CHAT[0], call, {"role": "tool", "content": "2"}],
        "tools": [{"name": "add"}],
    }
    assert list(read_samples([written])) == [sample]


@pytest.mark.parametrize(
    ("row", "complaint"),
    [
        ({"messages": CHAT[:1]}, "no assistant turn"),
        ({"messages": [{"role": "asistant", "content": "A"}]}, "Did you mean 'assistant'"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "'image_url'"),
        ({"prompt": {"a": 1}, "response": "A"}, "text is expected"),
    ],
)
def test_what_cannot_be_trained_is_refused(row, complaint):
    with pytest.raises(InputError, match=complaint):
        turns(row)
