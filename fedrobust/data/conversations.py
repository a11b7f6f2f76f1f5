"""Chat turns in the spellings that exist, brought to one."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from fedrobust.data.json_values import checked, parse
from fedrobust.data.rows import BadRowError
from fedrobust.data.samples import REASONING, turn
from fedrobust.errors import quote, suggest

REASONING_KEYS = (REASONING, "reasoning", "thinking", "thought", "complex_cot", "think")
REASONED = re.compile(r"reasoning|thinking|thought|rationale|(^|_)(cot|think)($|_)")
MEDIA = re.compile(r"(^|_)(image|img|picture|photo|audio|video)s?(_|\d|url|path|file|$)")

_ROLES = {
    **dict.fromkeys(["system", "developer"], "system"),
    **dict.fromkeys(["user", "human"], "user"),
    **dict.fromkeys(["assistant", "gpt", "chatgpt", "bot", "model", "ai"], "assistant"),
    **dict.fromkeys(["tool", "function", "observation", "function_response", "ipython"], "tool"),
    "function_call": "assistant",
}
_CONTENT_KEYS = ("content", "value", "text")
_WEIGHT_KEYS = ("weight", "loss_weight", "loss_scale", "loss_mask", "step_loss_mask", "loss")
_FLAG_KEYS = ("train", "training", "trainable", "train_on_turn", "label")
_MASK_KEYS = ("mask", "masked")
_TRUTHS = {"true": 1.0, "yes": 1.0, "false": 0.0, "no": 0.0}


@dataclass
class _Content:
    """What a turn's content parts hold."""

    texts: list[str] = field(default_factory=list)
    thoughts: list[str] = field(default_factory=list)
    calls: list[Any] = field(default_factory=list)
    results: list[dict[str, Any]] = field(default_factory=list)


def text_of(value: object, what: str) -> str:
    """A single value as text. Nothing is the empty text."""
    if isinstance(value, str):
        return value
    if value is None or value != value:  # NaN is how tables spell an empty cell
        return ""
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, Mapping | list | tuple | bytes):
        raise BadRowError(f"{what} is a {type(value).__name__}, where text is expected")
    return str(value)


def list_of(value: object, what: str) -> list[Any]:
    """A list, which a table holds as JSON text."""
    if isinstance(value, str):
        try:
            value = checked(parse(value)) if value.strip() else None
        except BadRowError as problem:
            raise BadRowError(f"{what} must be a list, and {problem}") from None
    if value is not None and not isinstance(value, list | tuple):
        raise BadRowError(f"{what} is {quote(value)}, where a list is expected")
    return list(value or ())


def is_filled(value: object) -> bool:
    if isinstance(value, str):
        return value.strip() not in ("", "[]")
    return bool(value) if isinstance(value, list | dict) else value is not None


def unwrapped(value: Any) -> Any:
    """The object or list that a table holds as JSON text. Any other value stays as it is."""
    if not (isinstance(value, str) and value.lstrip().startswith(("{", "["))):
        return value
    try:
        parsed = parse(value)
    except BadRowError:
        return value
    return checked(parsed)


def turns_in(value: object) -> list[Any] | None:
    """``value`` as a list of turns, if it is one or more turns, parsed or as JSON text."""
    if isinstance(value, list) and value and isinstance(value[0], Mapping):
        return value
    found = unwrapped(value)
    turns = list(map(unwrapped, found)) if isinstance(found, list) else [found]
    return turns if turns and all(map(role_of, turns)) else None


def role_of(raw: object) -> str | None:
    """The role of what is plainly a turn."""
    if not isinstance(raw, Mapping) or not {*_CONTENT_KEYS, "tool_calls"} & raw.keys():
        return None
    return _ROLES.get(str(raw.get("role", raw.get("from"))).lower())


def looks_like_turn(raw: object) -> bool:
    """Whether ``raw`` is meant as a turn, even one whose role is misspelt."""
    if not isinstance(raw, Mapping):
        return False
    keys = {str(key).strip().lower() for key in raw}
    return role_of(raw) is not None or keys >= {"role", "content"}


def tool_of(raw: object) -> Any:
    """A tool's schema, whichever of its levels are JSON text."""
    if not isinstance(tool := unwrapped(raw), dict):
        return tool
    return tool | {key: tool_of(tool[key]) for key in ("function", "parameters") if key in tool}


def messages_of(
    value: object, what: str, notes: set[str], *, may_be_empty: bool = False
) -> list[dict[str, Any]]:
    """``notes`` gains what is left out. An answer ``may_be_empty`` in a preference pair."""
    messages, thoughts = list[dict[str, Any]](), list[str]()
    for number, raw in enumerate(map(unwrapped, list_of(value, what)), 1):
        try:
            own = _messages(raw, notes)
            if raw.get("channel") == "analysis" and own == [turn("assistant", own[0]["content"])]:
                thoughts.append(own.pop()["content"])  # Harmony gives reasoning a turn of its own
                continue
            if thoughts and own[-1]["role"] == "assistant":
                own[-1][REASONING], thoughts = "\n\n".join(thoughts), []
            messages += own
            if is_empty_answer(own[-1]) and not may_be_empty:
                raise BadRowError("the assistant's turn is empty")
        except BadRowError as problem:
            raise BadRowError(f"in turn {number} of {what}, {problem}") from None
    return messages


def is_empty_answer(message: Mapping[str, Any]) -> bool:
    said = message["content"].strip() or "tool_calls" in message
    return message["role"] == "assistant" and not said


def reasoning_in(fields: Mapping[str, Any], answer: str) -> str:
    """The reasoning among a turn's or a row's fields, unless ``answer`` is a copy that holds it."""
    for key in REASONING_KEYS:
        if isinstance(text := fields.get(key), str) and text.strip():
            repeated = key == "thought" or "</think>" in answer  # SWE-agent's turns have both
            return "" if repeated and text.strip() in answer else text
    return ""


def media_note(name: str) -> str:
    return f"The media in {quote(name)} are left out, though answers may depend on them"


def _messages(raw: object, notes: set[str]) -> list[dict[str, Any]]:
    """One turn, after any tool results that it carries as content parts."""
    if not isinstance(raw, Mapping):
        raise BadRowError(f"{quote(raw)} is not an object with a role and content")
    fields = {str(key).strip().lower(): value for key, value in raw.items() if value is not None}
    speaker = text_of(fields.get("role", fields.get("from")), "the role").strip().lower()
    if speaker not in _ROLES:
        raise BadRowError(f"the role {quote(speaker)} is unknown ({suggest(speaker, _ROLES)})")
    content = next((fields[key] for key in _CONTENT_KEYS if key in fields), None)
    calls = list_of(fields.get("tool_calls"), "tool_calls")
    if speaker == "function_call":
        listed = isinstance(content, str) and content.lstrip().startswith("[")
        calls, content = list_of(content, "the call") if listed else [content], None
    elif "function_call" in fields:
        calls.append(fields["function_call"])
    parts = _content(content)
    text, calls = "".join(parts.texts), calls + parts.calls
    message = turn(_ROLES[speaker], text)
    if calls:
        if message["role"] != "assistant":
            raise BadRowError("a turn that is not the assistant's has tool calls")
        message["tool_calls"] = [_call(call) for call in calls]
    elif message["role"] == "user" and content is None:
        raise BadRowError("the user's turn has no 'content', 'value' or 'text'")
    if ids := list_of(fields.get("tool_call_ids"), "tool_call_ids"):
        fields.setdefault("tool_call_id", ids[0])
    message |= {key: text_of(fields[key], key) for key in ("tool_call_id", "name") if key in fields}
    if len(fields) > 2 or parts.thoughts:
        message |= _annotations(fields, message, parts.thoughts, notes)
    return [*parts.results, message] if text or calls or not parts.results else parts.results


def _annotations(
    fields: Mapping[str, Any], message: Mapping[str, Any], thoughts: list[str], notes: set[str]
) -> dict[str, Any]:
    """A turn's reasoning and weight."""
    notes.update(media_note(k) for k in fields if MEDIA.search(k) and is_filled(fields[k]))
    weight, kept = weight_in(fields), dict[str, Any]()
    if message["role"] != "assistant":
        if weight:
            notes.add(f"A {message['role']} turn is marked for training, and only answers are")
        return kept
    if thought := "\n\n".join(filter(None, thoughts)) or reasoning_in(fields, message["content"]):
        kept[REASONING] = thought
    elif any(isinstance(fields[key], list | dict) for key in fields if REASONED.search(key)):
        notes.add("Reasoning that is not text is left out")
    if weight == 0:
        kept["weight"] = 0
    elif weight not in (None, 1):
        notes.add("A turn's weight is neither 0 nor 1, and counts as 1")
    return kept


def weight_in(fields: Mapping[str, Any]) -> float | None:
    """None if there is none, and NaN if it is not a number or a truth value."""
    for key in (key for key in (*_WEIGHT_KEYS, *_FLAG_KEYS, *_MASK_KEYS) if key in fields):
        text = str(fields[key]).strip().lower()
        number = float(text) if re.fullmatch(r"\d+\.?\d*", text) else float("nan")
        weight = _TRUTHS.get(text, number)
        return 1 - weight if key in _MASK_KEYS else weight
    return None


def _content(content: object) -> _Content:
    found = _Content()
    for part in content if isinstance(content, list | tuple) else [content]:
        if not isinstance(part, Mapping) or part is content:
            found.texts.append(text_of(part, "the content"))
            continue
        kind = part.get("type") or "text"
        held = [part[key] for key in (str(kind), "text", "value", "content") if key in part]
        body = next((each for each in held if each is not None), None)
        if part.get("thought") is True:  # Gemini's spelling
            found.thoughts.append(text_of(body, "a content part"))
        elif kind in ("text", "input_text", "output_text", "refusal") and (held or len(part) < 2):
            found.texts.append(text_of(body, "a content part"))
        elif kind in ("thinking", "reasoning", "reasoning_text") and held:
            found.thoughts.append("".join(_content(body).texts))
        elif kind == "tool_use":
            found.calls.append({**part, "arguments": part.get("input")})
        elif kind == "tool_call":
            found.calls.append(body or part)
        elif kind == "tool_result":
            result = turn("tool", "".join(_content(part.get("content")).texts))
            found.results.append(
                result | {"tool_call_id": text_of(part.get("tool_use_id"), "an id")}
            )
        elif kind == "text":
            raise BadRowError(f"the content part {quote(part)} has no 'text' or 'value'")
        else:
            raise BadRowError(f"a content part is of type {quote(kind)}, and only text is trained")
    return found


def _call(raw: Any) -> dict[str, Any]:
    raw = checked(parse(raw)) if isinstance(raw, str) else raw
    function = raw.get("function") or raw if isinstance(raw, Mapping) else None
    if not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
        raise BadRowError(f"the tool call {quote(raw)} has no name")
    arguments = function.get("arguments") or {}
    if isinstance(parsed := unwrapped(arguments), dict):
        arguments = parsed
    call = {"type": "function", "function": {"name": function["name"], "arguments": arguments}}
    return {"id": text_of(raw["id"], "an id"), **call} if raw.get("id") is not None else call
