"""Read a model's turn: what it says, and the tools that it calls.

Markup is read by transformers' response parser. The templates here describe only the calls, so they
serve a tokenizer that ships none, and an endpoint that returns its model's text as it is.
"""

import json
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from fedrobust.agents.environments.tools import Call
from fedrobust.data.chat.dialect import CLOSE_THOUGHT, OPEN_THOUGHT
from fedrobust.data.json_values import DECODER, checked, parse
from fedrobust.data.rows import BadRowError
from fedrobust.data.tokens import Encoder

UNREADABLE = Call("unreadable_call")
_TAGGED = re.compile(r"<tool_call>(.*?)(?:</tool_call>|\Z)", re.DOTALL)
_OPENING = re.compile(r"<\|?tool_call(?:_start\|)?>")
_THOUGHT = re.compile(rf"\s*{OPEN_THOUGHT}.*?{CLOSE_THOUGHT}", re.DOTALL)
_CALL = rf"{_OPENING.pattern}.*?(?:</tool_call>|<tool_call\|>|<\|tool_call_end\|>|\Z)"
_CALL_OR_END_OF_THOUGHT = re.compile(rf"{_CALL}|({CLOSE_THOUGHT})", re.DOTALL)
_NAME, _KEY = r"(?P<name>[\w.-]+)", r"(?P<key>[\w.-]+)"
_VALUE = "(?P<value>.*?)"
"""It is not stripped, since code needs its white space. It also ends with its call, or each tag
that is not closed would be a search to that end."""


def _named(opening: str, closing: str, content: str, **options: Any) -> dict[str, Any]:
    call = {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}}
    field = {"open_pattern": opening, "close_pattern": closing, "transform": call}
    return field | {"content": content, "content_args": options, "repeats": True}


_MARKUPS = {
    "Qwen3.5, Qwen3-Coder and Nemotron": _named(
        rf"<tool_call>\s*<function={_NAME}>",
        r"</function>\s*</tool_call>",
        "xml-inline",
        tag_pattern=rf"<parameter={_KEY}>\n?{_VALUE}\n?(?:</parameter>|\Z)",
    ),
    "GLM": _named(
        rf"<tool_call>{_NAME}\s*(?=<arg_key>|</tool_call>)",
        "</tool_call>",
        "xml-inline",
        tag_pattern=rf"<arg_key>{_KEY}</arg_key>\s*<arg_value>{_VALUE}(?:</arg_value>|\Z)",
    ),
    "Gemma 4": _named(
        rf"<\|tool_call>call:{_NAME}",
        r"<tool_call\|>",
        "json",
        unquoted_keys=True,
        string_delims=[['<|"|>'] * 2],
    ),
    "LFM2.5": {
        "open_pattern": r"<\|tool_call_start\|>",
        "close_pattern": r"<\|tool_call_end\|>",
        "content": "python-call-list",
        "transform": {
            "type": "function",
            "function": {"name": "{name}", "arguments": "{arguments}"},
        },
        "transform_each": True,
        "repeats": True,
    },
}


class Reply(NamedTuple):
    """A policy's turn."""

    text: str
    calls: Sequence[Call] = ()


def reply_in(text: str, tools: Sequence[Any] = ()) -> Reply:
    """``tools`` are the schemas, which say whether a value in markup is a number or text."""
    thought = _thought_in(text)  # whose calls are not made
    said, calls = _after_thought(text[len(thought) :], tools)
    return Reply(thought + said, calls)


def local_reply(text: str, prompt: Sequence[int], encoder: Encoder, tools: Sequence[Any]) -> Reply:
    """A local model's turn, whose calls are in its own template's format."""
    chat, tokenizer = encoder.chat, encoder.tokenizer
    if chat.dialect.calls and (template := getattr(tokenizer, "response_template", None)):
        said, calls = _parsed(text, template, tokenizer.decode(prompt), tools)
        if calls and UNREADABLE not in calls:
            return Reply(said, calls)
    lead = tokenizer.decode(prompt[-16:]).rstrip()
    opened = lead.endswith(OPEN_THOUGHT) and CLOSE_THOUGHT in text
    if (reply := reply_in(OPEN_THOUGHT * opened + text, tools)).calls or not chat.dialect.calls:
        return reply
    # Otherwise, a name follows what the template puts before names, and JSON follows that.
    named = re.finditer(rf"{re.escape(chat.call_opening[-8:])}([\w.-]+)[^{{]*(?=\{{)", text)
    calls = [_call_at(text, found.end(), found[1]) for found in named if chat.call_opening]
    return Reply("", calls) if calls else Reply(chat.answer_in(text))


def plain_json(text: str) -> object:
    """What ``text`` holds, as it will be stored and read again. None, if it is not JSON."""
    try:
        checked([[[[[[found := parse(text)]]]]]])  # as deep as a call's arguments lie in a row
        return json.loads(json.dumps(found, ensure_ascii=False).encode(errors="replace"))
    except BadRowError:
        return None


def arguments_in(given: object) -> object:
    """As the data reader will take them. What is no object is passed on, for the tool to refuse."""
    found = plain_json(given) if isinstance(given, str) else given
    return found if isinstance(found, dict) else given or {}


def _thought_in(text: str) -> str:
    """Where the template opens it, only its end is in the text. An argument may quote that too."""
    if found := _THOUGHT.match(text):
        return found[0]
    ends = (each.end() for each in _CALL_OR_END_OF_THOUGHT.finditer(text) if each[1])
    return "" if _is_bare_call(text) else text[: next(ends, 0)]


def _is_bare_call(text: str) -> bool:
    return text.lstrip().startswith('{"name"')


def _after_thought(text: str, tools: Sequence[Any]) -> Reply:
    """The first call's format is the turn's, since an argument may quote any other."""
    if _is_bare_call(text):
        return Reply("", [_call_in(text)])
    if not (first := _OPENING.search(text)):
        return Reply(text)
    said, rest = text[: first.start()].strip(), text[first.start() :]
    for markup in _MARKUPS.values():
        if re.match(markup["open_pattern"], rest):
            return Reply(said, _marked_up(rest, markup, tools))
    return Reply(_TAGGED.sub("", text).strip(), list(map(_call_in, _TAGGED.findall(text))))


def _marked_up(text: str, markup: dict[str, Any], tools: Sequence[Any]) -> Sequence[Call]:
    """A call that is not closed may lack an argument, so it is not made."""
    ends = [found.end() for found in re.finditer(markup["close_pattern"], text)]
    template = {"start_anchor": "\0", "fields": {"tool_calls": markup}}
    return _parsed(text[: max(ends, default=0)], template, "", tools).calls or [UNREADABLE]


def _parsed(text: str, template: dict[str, Any], prefix: str, tools: Sequence[Any]) -> Reply:
    from transformers.utils.chat_parsing import parse_response  # which takes a second to import

    try:
        found = parse_response(text, template, prefix=prefix, tools=list(tools))
        blocks = (own if isinstance(own, list) else [own] for own in found.get("tool_calls") or ())
        calls = [_call_in(json.dumps(each["function"])) for block in blocks for each in block]
    except (ValueError, RecursionError):  # what a model writes need not parse
        return Reply("", [UNREADABLE])
    return Reply(found.get("content") or "", calls)


def _call_in(text: str) -> Call:
    found = plain_json(text)
    if not isinstance(found, dict) or not isinstance(found.get("name"), str):
        return UNREADABLE
    return Call(found["name"], arguments_in(found.get("arguments") or found.get("parameters")))


def _call_at(text: str, start: int, name: str) -> Call:
    try:
        return Call(name, arguments_in(text[start : DECODER.raw_decode(text, start)[1]]))
    except (ValueError, RecursionError):
        return UNREADABLE
