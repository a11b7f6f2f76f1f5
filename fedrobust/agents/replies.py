"""Parse the text of a model's turn into what it says and the tools that it calls.

Model families write calls in different formats: as JSON, bare or in ``<tool_call>`` tags, or in a
markup of their own. transformers' response parser reads the markups, given a template. The
templates here describe only the calls. They serve for a tokenizer that ships no template, and for
an endpoint that returns its model's text unparsed.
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
"""Stands for a call that cannot be parsed. There is no such tool, so the agent gets an error."""

_JSON_IN_TAGS = re.compile(r"<tool_call>(.*?)(?:</tool_call>|\Z)", re.DOTALL)
_CALL_OPENING = re.compile(r"<\|?tool_call(?:_start\|)?>")
_WHOLE_CALL = rf"{_CALL_OPENING.pattern}.*?(?:</tool_call>|<tool_call\|>|<\|tool_call_end\|>|\Z)"
_WHOLE_THOUGHT = re.compile(rf"\s*{OPEN_THOUGHT}.*?{CLOSE_THOUGHT}", re.DOTALL)
_CALL_OR_END_OF_THOUGHT = re.compile(rf"{_WHOLE_CALL}|(?P<end>{CLOSE_THOUGHT})", re.DOTALL)

_NAME = r"(?P<name>[\w.-]+)"
_KEY = r"(?P<key>[\w.-]+)"
_VALUE = "(?P<value>.*?)"
"""An argument's value is not stripped, since code needs its white space. The patterns also let it
end where its call ends. Otherwise each tag that is not closed would cost a search to that end."""


def _call_markup(opening: str, closing: str, content: str, **options: Any) -> dict[str, Any]:
    """A parser's template for calls whose ``opening`` pattern has the tool's name."""
    return {
        "open_pattern": opening,
        "close_pattern": closing,
        "transform": {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}},
        "content": content,
        "content_args": options,
        "repeats": True,
    }


_MARKUPS = {
    "Qwen3.5, Qwen3-Coder and Nemotron": _call_markup(
        rf"<tool_call>\s*<function={_NAME}>",
        r"</function>\s*</tool_call>",
        "xml-inline",
        tag_pattern=rf"<parameter={_KEY}>\n?{_VALUE}\n?(?:</parameter>|\Z)",
    ),
    "GLM": _call_markup(
        rf"<tool_call>{_NAME}\s*(?=<arg_key>|</tool_call>)",
        "</tool_call>",
        "xml-inline",
        tag_pattern=rf"<arg_key>{_KEY}</arg_key>\s*<arg_value>{_VALUE}(?:</arg_value>|\Z)",
    ),
    "Gemma 4": _call_markup(
        rf"<\|tool_call>call:{_NAME}",
        r"<tool_call\|>",
        "json",
        unquoted_keys=True,
        string_delims=[['<|"|>', '<|"|>']],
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
    """A policy's turn: what it says, and the calls that it makes."""

    text: str
    calls: Sequence[Call] = ()


def parse_reply(text: str, tools: Sequence[Any] = ()) -> Reply:
    """Parse a turn in any known format. A call inside a leading thought stays text.

    ``tools`` are the tools' schemas, which say whether a value in markup is a number or text.
    """
    thought = _leading_thought(text)
    reply = _parse_after_thought(text[len(thought) :], tools)
    return Reply(thought + reply.text, reply.calls)


def parse_local_reply(
    text: str, prompt: Sequence[int], encoder: Encoder, tools: Sequence[Any]
) -> Reply:
    """Parse a local model's turn, whose calls are in the format of its chat template.

    The first of three ways that finds a call counts: the tokenizer's response template, the known
    formats, and a search for the text that the chat template puts before a tool's name.
    """
    chat, tokenizer = encoder.chat, encoder.tokenizer
    template = getattr(tokenizer, "response_template", None)
    if chat.dialect.has_tool_format and template:
        reply = _parse_with_template(text, template, tokenizer.decode(prompt), tools)
        if reply.calls and UNREADABLE not in reply.calls:
            return reply

    prompt_opens_thought = tokenizer.decode(prompt[-16:]).rstrip().endswith(OPEN_THOUGHT)
    if prompt_opens_thought and CLOSE_THOUGHT in text:
        reply = parse_reply(OPEN_THOUGHT + text, tools)
    else:
        reply = parse_reply(text, tools)
    if reply.calls or not chat.dialect.has_tool_format:
        return reply

    calls = _calls_after_opening(text, chat.call_opening)
    return Reply("", calls) if calls else Reply(chat.answer_in(text))


def parse_json(text: str) -> object:
    """Parse JSON into just what a stored trajectory would give back. None if it is not valid."""
    try:
        value = parse(text)
        checked([[[[[[value]]]]]])  # a call's arguments lie this deep in a stored row
        return json.loads(json.dumps(value, ensure_ascii=False).encode(errors="replace"))
    except BadRowError:
        return None


def parse_arguments(arguments: object) -> object:
    """A call's arguments as a dict, whether they came as one or as JSON text.

    Empty arguments become ``{}``. Anything else is passed on as it is, for the tool to refuse.
    """
    parsed = parse_json(arguments) if isinstance(arguments, str) else arguments
    if isinstance(parsed, dict):
        return parsed
    return arguments or {}


def _leading_thought(text: str) -> str:
    """The reasoning with which ``text`` starts, up to its closing tag, or "" if there is none.

    Where the chat template opens the thought, only the closing tag is in the text. An argument
    may also quote that tag, so a tag inside a call does not count.
    """
    whole_thought = _WHOLE_THOUGHT.match(text)
    if whole_thought:
        return whole_thought[0]
    if _is_bare_json_call(text):
        return ""
    for match in _CALL_OR_END_OF_THOUGHT.finditer(text):
        if match["end"]:
            return text[: match.end()]
    return ""


def _is_bare_json_call(text: str) -> bool:
    return text.lstrip().startswith('{"name"')


def _parse_after_thought(text: str, tools: Sequence[Any]) -> Reply:
    """The first call decides the format of all, since an argument may quote any other format."""
    if _is_bare_json_call(text):
        return Reply("", [_parse_json_call(text)])
    opening = _CALL_OPENING.search(text)
    if not opening:
        return Reply(text)

    before_calls, from_first_call = text[: opening.start()], text[opening.start() :]
    for markup in _MARKUPS.values():
        if re.match(markup["open_pattern"], from_first_call):
            return Reply(before_calls.strip(), _parse_markup(from_first_call, markup, tools))
    calls = [_parse_json_call(content) for content in _JSON_IN_TAGS.findall(text)]
    return Reply(_JSON_IN_TAGS.sub("", text).strip(), calls)


def _parse_markup(text: str, markup: dict[str, Any], tools: Sequence[Any]) -> Sequence[Call]:
    """Parse the calls that are closed. One that is not may lack an argument, so it is not made."""
    ends = [match.end() for match in re.finditer(markup["close_pattern"], text)]
    closed_calls = text[: max(ends, default=0)]
    template = {"start_anchor": "\0", "fields": {"tool_calls": markup}}
    return _parse_with_template(closed_calls, template, "", tools).calls or [UNREADABLE]


def _parse_with_template(
    text: str, template: dict[str, Any], prompt: str, tools: Sequence[Any]
) -> Reply:
    from transformers.utils.chat_parsing import parse_response  # which takes a second to import

    calls = []
    try:
        parsed = parse_response(text, template, prefix=prompt, tools=list(tools))
        for block in parsed.get("tool_calls") or ():
            entries = block if isinstance(block, list) else [block]  # a block may hold several
            calls += [_parse_json_call(json.dumps(entry["function"])) for entry in entries]
    except (ValueError, RecursionError):  # what a model writes need not parse
        return Reply("", [UNREADABLE])
    return Reply(parsed.get("content") or "", calls)


def _parse_json_call(text: str) -> Call:
    """Parse ``{"name": …, "arguments": …}``. Some models write "parameters" for "arguments"."""
    call = parse_json(text)
    if not isinstance(call, dict) or not isinstance(call.get("name"), str):
        return UNREADABLE
    return Call(call["name"], parse_arguments(call.get("arguments") or call.get("parameters")))


def _calls_after_opening(text: str, opening: str) -> list[Call]:
    """Find calls that are the end of ``opening``, then a tool's name, and later a JSON object."""
    if not opening:
        return []
    calls = []
    for match in re.finditer(rf"{re.escape(opening[-8:])}{_NAME}[^{{]*(?=\{{)", text):
        try:
            _, end = DECODER.raw_decode(text, match.end())
            calls.append(Call(match["name"], parse_arguments(text[match.end() : end])))
        except (ValueError, RecursionError):
            calls.append(UNREADABLE)
    return calls
