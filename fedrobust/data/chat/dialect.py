"""``Dialect``: the form in which one chat template must be given a conversation.

Templates differ: one has no system role, another has no format for tool calls, and a third reads
reasoning from a field named ``thinking``. ``trials.py`` detects a template's dialect. The dialect
then rewrites a sample in two steps:

    turns, tools = dialect.arrange(sample.messages, sample.tools)  # which turns there are
    messages = dialect.spelt(turns)  # the names and types of each turn's fields
"""

import itertools
import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from fedrobust.data.samples import REASONING, Message, turn

OPEN_THOUGHT = "<think>"
CLOSE_THOUGHT = "</think>"

REASONING_FIELDS = (REASONING, "thinking", "reasoning", "thought")
"""The fields of a turn from which templates read its reasoning."""
INLINE = "inline"
"""In place of a field's name: the reasoning goes between ``<think>`` tags in the turn's text."""

_INLINE_THOUGHT = re.compile(
    rf"(?:\s*{OPEN_THOUGHT}|(?=.*?\n{CLOSE_THOUGHT}))(.*?){CLOSE_THOUGHT}(.*)", re.DOTALL
)
"""Captures the reasoning, and the answer after it.

The opening tag may be missing, because it was in the prompt. The closing tag must then begin a
line.
"""


@dataclass(frozen=True)
class Dialect:
    """What one template can render, and how it must be given each thing."""

    needs_content_parts: bool = False
    """A turn's content must be a list of typed parts, and not a text."""
    has_system_role: bool = True
    reasoning_field: str | None = None
    """One of ``REASONING_FIELDS``, or ``INLINE``, or None if the template renders no reasoning."""
    has_tool_format: bool = False
    """The template has its own format for tool calls and results. Only then do the rest apply."""
    needs_text_arguments: bool = False
    """A call's arguments must be JSON text, and not an object."""
    accepts_any_call_id: bool = False
    accepts_bare_schemas: bool = False
    """A tool's schema need not be wrapped in ``{"type": "function", "function": ...}``."""
    lists_tools: bool = True
    """The template writes the tools' schemas into the prompt."""
    renders_text_with_calls: bool = True
    """The template renders a turn's text before that turn's calls."""
    allows_parallel_calls: bool = True
    """One turn may have several calls."""

    def arrange(
        self, messages: Sequence[Message], tools: Sequence[Any]
    ) -> tuple[list[Message], list[Any]]:
        """Rewrite a conversation into turns and tools that the template can render."""
        turns = [self.with_reasoning_apart(message) for message in messages]
        if tools and not (self.has_tool_format and self.lists_tools):
            turns = _list_tools_in_system_turn(turns, tools)
            tools = ()

        if not self.has_tool_format:
            turns = list(_calls_as_tagged_text(turns))
        elif any("tool_calls" in message for message in turns):
            turns = list(_with_call_ids(turns, keep_ids=self.accepts_any_call_id))
            if not self.allows_parallel_calls:
                turns = list(_one_call_per_turn(turns))

        if not self.has_system_role:
            turns = _fold_system_into_user(turns)
        return turns, [self._wrap_schema(tool) for tool in tools]

    def to_template_fields(self, messages: Sequence[Message]) -> list[Message]:
        """Return copies of arranged turns, with each field as the template reads it."""
        return [self._convert_fields(dict(message)) for message in messages]

    def with_reasoning_apart(self, message: Message) -> Message:
        """Return an answer with its reasoning in the ``REASONING`` field, and not in its text.

        For ``INLINE``, the reasoning and the text keep the white space that goes beside the tags.
        """
        if message["role"] != "assistant" or self.reasoning_field is None:
            return message
        reasoning = message.get(REASONING)
        text = message["content"]
        if reasoning:
            reasoning = f"\n{reasoning.strip()}\n"
            text = "\n\n" + text
        else:
            match = _INLINE_THOUGHT.fullmatch(text) if CLOSE_THOUGHT in text else None
            if not match:
                return message
            reasoning, text = match.groups()
        if self.reasoning_field != INLINE:
            reasoning = reasoning.strip()
            text = text.lstrip("\n")
        return {**message, REASONING: reasoning, "content": text}

    def _convert_fields(self, message: dict[str, Any]) -> Message:
        reasoning = message.pop(REASONING, None)
        calls = message.get("tool_calls", ())
        drops_text = calls and not self.renders_text_with_calls
        if drops_text:
            message["content"] = ""

        if reasoning and self.reasoning_field == INLINE and not drops_text:
            message["content"] = OPEN_THOUGHT + reasoning + CLOSE_THOUGHT + message["content"]
        elif reasoning and self.reasoning_field in REASONING_FIELDS:
            # gpt-oss refuses a call with both reasoning and text, and writes either as reasoning.
            if calls and self.reasoning_field == "thinking" and message["content"]:
                reasoning = f"{reasoning}\n\n{message['content']}"
                message["content"] = ""
            message[self.reasoning_field] = reasoning

        if calls and self.needs_text_arguments:
            message["tool_calls"] = [_with_text_arguments(call) for call in calls]
        if self.needs_content_parts:
            message["content"] = [{"type": "text", "text": message["content"]}]
        return message

    def _wrap_schema(self, tool: Any) -> Any:
        is_bare = isinstance(tool, dict) and "function" not in tool
        if is_bare and not self.accepts_bare_schemas:
            return {"type": "function", "function": tool}
        return tool


def _list_tools_in_system_turn(messages: list[Message], tools: Sequence[Any]) -> list[Message]:
    """Add the tools' schemas to the system turn, which is made if there is none."""
    listing = _in_tags("tools", "\n".join(json.dumps(tool, ensure_ascii=False) for tool in tools))
    first, *rest = messages
    if first["role"] == "system":
        return [turn("system", f"{first['content']}\n\n{listing}"), *rest]
    return [turn("system", listing), *messages]


def _calls_as_tagged_text(messages: Sequence[Message]) -> Iterator[Message]:
    """Write calls and results as text, in the tags that Hermes and Qwen models use.

    Calls go into their assistant turn's text. Each run of results becomes one user turn.
    """
    for is_result, group in itertools.groupby(messages, lambda message: message["role"] == "tool"):
        if is_result:
            results = [_in_tags("tool_response", message["content"]) for message in group]
            yield turn("user", "\n".join(results))
            continue
        for message in group:
            texts = [message["content"]] if message["content"] else []
            for call in message.get("tool_calls", ()):
                call_json = json.dumps(call["function"], ensure_ascii=False)
                texts.append(_in_tags("tool_call", call_json))
            kept_fields = {key: message[key] for key in (REASONING, "weight") if key in message}
            yield turn(message["role"], "\n".join(texts)) | kept_fields


def _with_call_ids(messages: Sequence[Message], *, keep_ids: bool) -> Iterator[Message]:
    """Give every call an id, and every result the id and the name of its call.

    Made-up ids have nine characters, as Mistral's template requires. A result that names no known
    call is taken to answer the first call that has no result yet.
    """
    numbers = itertools.count()
    unanswered: dict[str, dict[str, Any]] = {}  # the latest turn's calls, by their id in the sample
    for message in messages:
        if message.get("tool_calls"):
            calls = []
            unanswered = {}
            for original in message["tool_calls"]:
                made_up_id = f"c{next(numbers):08}"
                original_id = original.get("id", made_up_id)
                call = original | {"id": original_id if keep_ids else made_up_id}
                calls.append(call)
                unanswered[original_id] = call
            yield {**message, "tool_calls": calls}
        elif message["role"] == "tool" and unanswered:
            original_id = message.get("tool_call_id", "")
            if original_id not in unanswered:
                original_id = next(iter(unanswered))
            call = unanswered.pop(original_id)
            yield {"name": call["function"]["name"], **message, "tool_call_id": call["id"]}
        else:
            yield message


def _one_call_per_turn(messages: Sequence[Message]) -> Iterator[Message]:
    """Give each call a turn of its own, followed by that call's result."""
    call_turns: list[Message] = []
    results: list[Message] = []
    for message in messages:
        if message["role"] == "tool":
            results.append(message)
            continue
        yield from _interleave(call_turns, results)
        call_turns = []
        results = []
        if message.get("tool_calls"):
            call_turns = _split_calls(message)
        else:
            yield message
    yield from _interleave(call_turns, results)


def _split_calls(message: Message) -> list[Message]:
    """Make one turn for each of a turn's calls. The first keeps the text and the reasoning."""
    first_call, *later_calls = message["tool_calls"]
    empty_turn = turn("assistant", "") | {"weight": message.get("weight")}
    later_turns = [empty_turn | {"tool_calls": [call]} for call in later_calls]
    return [{**message, "tool_calls": [first_call]}, *later_turns]


def _interleave(call_turns: list[Message], results: list[Message]) -> Iterator[Message]:
    """Yield each call and then its result. Results that match no call come last."""
    results_by_id = {result.get("tool_call_id"): result for result in results}
    unmatched = list(results)
    for call_turn in call_turns:
        yield call_turn
        result = results_by_id.pop(call_turn["tool_calls"][0]["id"], None)
        if result is not None:
            yield result
            unmatched.remove(result)
    yield from unmatched


def _fold_system_into_user(messages: Sequence[Message]) -> list[Message]:
    """Put system text at the start of the user turn that follows it, or into a new user turn."""
    folded: list[Message] = []
    system_text = ""
    for message in messages:
        if message["role"] == "system":
            system_text += f"{message['content']}\n\n"
            continue
        if system_text and message["role"] == "user":
            message = {**message, "content": system_text + message["content"]}
        elif system_text:
            folded.append(turn("user", system_text.removesuffix("\n\n")))
        folded.append(message)
        system_text = ""
    return folded


def _with_text_arguments(call: dict[str, Any]) -> dict[str, Any]:
    arguments = call["function"]["arguments"]
    if not isinstance(arguments, str):
        arguments = json.dumps(arguments, ensure_ascii=False)
    return call | {"function": call["function"] | {"arguments": arguments}}


def _in_tags(tag: str, text: str) -> str:
    return f"<{tag}>\n{text}\n</{tag}>"
