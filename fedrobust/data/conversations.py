"""Convert chat turns from the many spellings that data sets use to ``samples.Message``.

A *raw* turn is one as a file has it, in the spelling of OpenAI, Anthropic, Gemini, ShareGPT or
another tool. Start at ``messages_of``. Parameters named ``notes`` gain a sentence for the user
about each thing that is left out.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from fedrobust.data.cells import is_filled, list_of, parse_if_json, text_of
from fedrobust.data.json_values import checked, parse
from fedrobust.data.rows import BadRowError
from fedrobust.data.samples import REASONING, turn
from fedrobust.errors import quote, suggest

Turns = list[dict[str, Any]]

REASONING_KEYS = (REASONING, "reasoning", "thinking", "thought", "complex_cot", "think")
"""The fields and columns that are read as reasoning."""
REASONING_NAME = re.compile(r"reasoning|thinking|thought|rationale|(^|_)(cot|think)($|_)")
"""Any name that suggests reasoning, whether or not it is read."""
MEDIA_NAME = re.compile(r"(^|_)(image|img|picture|photo|audio|video)s?(_|\d|url|path|file|$)")

_ROLE_OF_SPEAKER = {
    **dict.fromkeys(["system", "developer"], "system"),
    **dict.fromkeys(["user", "human"], "user"),
    **dict.fromkeys(["assistant", "gpt", "chatgpt", "bot", "model", "ai"], "assistant"),
    **dict.fromkeys(["tool", "function", "observation", "function_response", "ipython"], "tool"),
    "function_call": "assistant",
}
_CONTENT_KEYS = ("content", "value", "text")
_TEXT_PART_TYPES = ("text", "input_text", "output_text", "refusal")
_REASONING_PART_TYPES = ("thinking", "reasoning", "reasoning_text")

# The fields that say whether a turn is trained. In a mask, 1 means that it is not.
_WEIGHT_KEYS = ("weight", "loss_weight", "loss_scale", "loss_mask", "step_loss_mask", "loss")
_FLAG_KEYS = ("train", "training", "trainable", "train_on_turn", "label")
_MASK_KEYS = ("mask", "masked")
_WEIGHT_OF_WORD = {"true": 1.0, "yes": 1.0, "false": 0.0, "no": 0.0}


@dataclass
class _ContentParts:
    """The parts of one turn's content, sorted by kind."""

    texts: list[str] = field(default_factory=list)
    thoughts: list[str] = field(default_factory=list)
    calls: list[Any] = field(default_factory=list)
    tool_results: Turns = field(default_factory=list)


def messages_of(
    value: object, what: str, notes: set[str], *, allow_empty_answer: bool = False
) -> Turns:
    """Convert a list of raw turns. ``what`` names the list in an error message.

    An empty answer is refused, unless ``allow_empty_answer`` is set, as for a preference pair.
    """
    messages: Turns = []
    pending_thoughts: list[str] = []
    for number, item in enumerate(list_of(value, what), 1):
        raw = parse_if_json(item)
        try:
            converted = _convert_turn(raw, notes)
            last = converted[-1]
            if raw.get("channel") == "analysis" and _is_bare_answer(converted):
                # OpenAI's Harmony format gives reasoning a turn of its own, before the answer.
                pending_thoughts.append(last["content"])
                continue
            if pending_thoughts and last["role"] == "assistant":
                last[REASONING] = "\n\n".join(pending_thoughts)
                pending_thoughts = []
            if is_empty_answer(last) and not allow_empty_answer:
                raise BadRowError("the assistant's turn is empty")
            messages += converted
        except BadRowError as problem:
            raise BadRowError(f"in turn {number} of {what}, {problem}") from None
    return messages


def turns_in(value: object) -> list[Any] | None:
    """Return the raw turns in a cell, or None if it holds something else.

    The cell may hold one turn or a list of turns, either parsed or as JSON text.
    """
    if isinstance(value, list) and value and isinstance(value[0], Mapping):
        return value
    parsed = parse_if_json(value)
    items = [parse_if_json(item) for item in parsed] if isinstance(parsed, list) else [parsed]
    if items and all(role_of(item) for item in items):
        return items
    return None


def role_of(raw: object) -> str | None:
    """Return a raw turn's role, or None unless ``raw`` has both content and a known role."""
    if not isinstance(raw, Mapping) or not {*_CONTENT_KEYS, "tool_calls"} & raw.keys():
        return None
    speaker = raw.get("role", raw.get("from"))
    return _ROLE_OF_SPEAKER.get(str(speaker).lower())


def looks_like_turn(raw: object) -> bool:
    """Whether ``raw`` is meant as a turn, even one whose role is misspelt."""
    if not isinstance(raw, Mapping):
        return False
    keys = {str(key).strip().lower() for key in raw}
    return role_of(raw) is not None or keys >= {"role", "content"}


def is_empty_answer(message: Mapping[str, Any]) -> bool:
    """Whether ``message`` is an assistant turn with neither text nor a tool call."""
    has_content = message["content"].strip() or "tool_calls" in message
    return message["role"] == "assistant" and not has_content


def parse_tool(raw: object) -> Any:
    """Return a tool's schema, with each level that is JSON text parsed."""
    tool = parse_if_json(raw)
    if not isinstance(tool, dict):
        return tool
    return tool | {key: parse_tool(tool[key]) for key in ("function", "parameters") if key in tool}


def reasoning_in(fields: Mapping[str, Any], answer: str) -> str:
    """Return the reasoning in a turn's fields or a row's cells, or "" if there is none.

    Reasoning that the answer already holds is not returned, so that it is not trained twice.
    """
    for key in REASONING_KEYS:
        reasoning = fields.get(key)
        if isinstance(reasoning, str) and reasoning.strip():
            # SWE-agent's turns have their "thought" in the answer too.
            may_be_repeated = key == "thought" or "</think>" in answer
            if may_be_repeated and reasoning.strip() in answer:
                return ""
            return reasoning
    return ""


def weight_in(fields: Mapping[str, Any]) -> float | None:
    """Return the loss weight that a turn's fields or a row's cells give, or None if they give none.

    The weight is NaN if the field is neither a number nor a truth value.
    """
    for key in (*_WEIGHT_KEYS, *_FLAG_KEYS, *_MASK_KEYS):
        if key in fields:
            text = str(fields[key]).strip().lower()
            if re.fullmatch(r"\d+\.?\d*", text):
                value = float(text)
            else:
                value = _WEIGHT_OF_WORD.get(text, float("nan"))
            return 1 - value if key in _MASK_KEYS else value
    return None


def media_note(name: str) -> str:
    return f"The media in {quote(name)} are left out, though answers may depend on them"


def _is_bare_answer(messages: Turns) -> bool:
    """Whether ``messages`` is one assistant turn that has nothing but text."""
    return messages == [turn("assistant", messages[0]["content"])]


def _convert_turn(raw: object, notes: set[str]) -> Turns:
    """Convert one raw turn. Tool results among its content parts become turns before it."""
    if not isinstance(raw, Mapping):
        raise BadRowError(f"{quote(raw)} is not an object with a role and content")
    fields = {str(key).strip().lower(): value for key, value in raw.items() if value is not None}
    speaker = text_of(fields.get("role", fields.get("from")), "the role").strip().lower()
    if speaker not in _ROLE_OF_SPEAKER:
        hint = suggest(speaker, _ROLE_OF_SPEAKER)
        raise BadRowError(f"the role {quote(speaker)} is unknown ({hint})")
    role = _ROLE_OF_SPEAKER[speaker]

    content, raw_calls = _content_and_calls(fields, speaker)
    parts = _sort_content(content)
    raw_calls += parts.calls
    text = "".join(parts.texts)
    message = turn(role, text)
    if raw_calls:
        if role != "assistant":
            raise BadRowError("a turn that is not the assistant's has tool calls")
        message["tool_calls"] = [_convert_call(call) for call in raw_calls]
    elif role == "user" and content is None:
        raise BadRowError("the user's turn has no 'content', 'value' or 'text'")

    call_ids = list_of(fields.get("tool_call_ids"), "tool_call_ids")
    if call_ids:
        fields.setdefault("tool_call_id", call_ids[0])
    for key in ("tool_call_id", "name"):
        if key in fields:
            message[key] = text_of(fields[key], key)
    if len(fields) > 2 or parts.thoughts:  # most turns have only a role and content
        _add_reasoning_and_weight(message, fields, parts.thoughts, notes)

    if parts.tool_results and not text and not raw_calls:
        return parts.tool_results
    return [*parts.tool_results, message]


def _content_and_calls(fields: Mapping[str, Any], speaker: str) -> tuple[object, list[Any]]:
    """Return a raw turn's content, and the tool calls that it has outside its content parts."""
    content = next((fields[key] for key in _CONTENT_KEYS if key in fields), None)
    calls = list_of(fields.get("tool_calls"), "tool_calls")
    if speaker == "function_call":  # ShareGPT's form: the content is a call, or a list of calls
        if isinstance(content, str) and content.lstrip().startswith("["):
            return None, list_of(content, "the call")
        return None, [content]
    if "function_call" in fields:
        calls.append(fields["function_call"])
    return content, calls


def _add_reasoning_and_weight(
    message: dict[str, Any], fields: Mapping[str, Any], thoughts: list[str], notes: set[str]
) -> None:
    """Give an assistant turn its reasoning, and ``weight`` 0 if it is not to be trained."""
    for key, value in fields.items():
        if MEDIA_NAME.search(key) and is_filled(value):
            notes.add(media_note(key))
    weight = weight_in(fields)
    if message["role"] != "assistant":
        if weight:
            notes.add(f"A {message['role']} turn is marked for training, and only answers are")
        return

    reasoning = "\n\n".join(thought for thought in thoughts if thought)
    if not reasoning:
        reasoning = reasoning_in(fields, message["content"])
    if reasoning:
        message[REASONING] = reasoning
    elif any(isinstance(fields[key], list | dict) for key in fields if REASONING_NAME.search(key)):
        notes.add("Reasoning that is not text is left out")

    if weight == 0:
        message["weight"] = 0
    elif weight not in (None, 1):
        notes.add("A turn's weight is neither 0 nor 1, and counts as 1")


def _sort_content(content: object) -> _ContentParts:
    """Sort a turn's content, which is one text or a list of texts and typed parts."""
    parts = _ContentParts()
    if not isinstance(content, list | tuple):
        parts.texts.append(text_of(content, "the content"))
        return parts
    for part in content:
        if isinstance(part, Mapping):
            _add_typed_part(parts, part)
        else:
            parts.texts.append(text_of(part, "the content"))
    return parts


def _add_typed_part(parts: _ContentParts, part: Mapping[str, Any]) -> None:
    """Add a part such as ``{"type": "text", "text": "Hi"}``. Media, such as images, are refused."""
    kind = part.get("type") or "text"
    body_keys = [key for key in (str(kind), "text", "value", "content") if key in part]
    body = next((part[key] for key in body_keys if part[key] is not None), None)
    is_empty = len(part) < 2  # at most a type

    if part.get("thought") is True:  # Gemini's spelling
        parts.thoughts.append(text_of(body, "a content part"))
    elif kind in _TEXT_PART_TYPES and (body_keys or is_empty):
        parts.texts.append(text_of(body, "a content part"))
    elif kind in _REASONING_PART_TYPES and body_keys:
        parts.thoughts.append("".join(_sort_content(body).texts))
    elif kind == "tool_use":
        parts.calls.append({**part, "arguments": part.get("input")})
    elif kind == "tool_call":
        parts.calls.append(body or part)
    elif kind == "tool_result":
        result = turn("tool", "".join(_sort_content(part.get("content")).texts))
        result["tool_call_id"] = text_of(part.get("tool_use_id"), "an id")
        parts.tool_results.append(result)
    elif kind == "text":
        raise BadRowError(f"the content part {quote(part)} has no 'text' or 'value'")
    else:
        raise BadRowError(f"a content part is of type {quote(kind)}, and only text is trained")


def _convert_call(raw: Any) -> dict[str, Any]:
    """Convert a tool call to OpenAI's form, with its arguments as an object where possible."""
    if isinstance(raw, str):
        raw = checked(parse(raw))
    function = None
    if isinstance(raw, Mapping):
        function = raw.get("function") or raw
    if not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
        raise BadRowError(f"the tool call {quote(raw)} has no name")

    arguments = function.get("arguments") or {}
    parsed_arguments = parse_if_json(arguments)
    if isinstance(parsed_arguments, dict):
        arguments = parsed_arguments
    call = {"type": "function", "function": {"name": function["name"], "arguments": arguments}}
    if raw.get("id") is None:
        return call
    return {"id": text_of(raw["id"], "an id"), **call}
