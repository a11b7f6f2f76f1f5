"""Detect a chat template's ``Dialect`` by rendering short trial conversations.

Each part of a trial conversation holds a word, such as ``TrialAnswer``, that is in no template's
own text. A template supports a form of input if those words come out, in the right order.
"""

import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from fedrobust.data.chat.dialect import INLINE, REASONING_FIELDS, Dialect
from fedrobust.data.chat.template import TemplateError, render
from fedrobust.data.samples import REASONING, Message, tool_call, turn

TOOL_NAME = "probe"
CALL_ID = "c00000000"
TOOL = {
    "name": TOOL_NAME,
    "description": "TrialDescribed",
    "parameters": {
        "type": "object",
        "properties": {"key": {"type": "string", "description": "A key"}},
        "required": ["key"],
    },
}
_TOOL_CALL = tool_call(TOOL_NAME, {"key": "TrialArgument"}, CALL_ID)

# The turns of which trial conversations are made.
QUESTION = turn("user", "TrialQuestion")
ANSWER = turn("assistant", "TrialAnswer")
CALL = turn("assistant", "") | {"tool_calls": [_TOOL_CALL]}
RESULT = turn("tool", "TrialResult")

_TOOL_USE = [CALL, RESULT, ANSWER]
_TOOL_USE_WORDS = ["TrialQuestion", "TrialArgument", "TrialResult", "TrialAnswer"]


def detect_dialect(tokenizer: Any) -> Dialect:
    """Detect one feature after another. Each trial uses what the earlier ones have found."""
    dialect = Dialect(needs_content_parts=_needs_content_parts(tokenizer))
    dialect = replace(dialect, has_system_role=_has_system_role(tokenizer, dialect))
    for needs_text_arguments in (False, True):
        candidate = replace(
            dialect, has_tool_format=True, needs_text_arguments=needs_text_arguments
        )
        if _renders(tokenizer, candidate, _TOOL_USE, _TOOL_USE_WORDS, [TOOL]):
            dialect = _with_tool_features(tokenizer, candidate)
            break
    return replace(dialect, reasoning_field=_reasoning_field(tokenizer, dialect))


def _needs_content_parts(tokenizer: Any) -> bool:
    words = ["TrialQuestion", "TrialAnswer"]
    if _renders(tokenizer, Dialect(), [ANSWER], words):
        return False
    return _renders(tokenizer, Dialect(needs_content_parts=True), [ANSWER], words)


def _has_system_role(tokenizer: Any, dialect: Dialect) -> bool:
    messages = dialect.to_template_fields([turn("system", "TrialRules"), QUESTION])
    try:
        return "TrialRules" in render(tokenizer, messages, generation_prompt=True)
    except TemplateError:
        return False


def _with_tool_features(tokenizer: Any, dialect: Dialect) -> Dialect:
    """Fill in the details of a template that has its own format for tool calls."""
    lists_tools = _renders(tokenizer, dialect, _TOOL_USE, ["TrialDescribed"], [TOOL])

    unwrapped = replace(dialect, accepts_bare_schemas=True)
    lists_bare_schemas = _renders(tokenizer, unwrapped, _TOOL_USE, ["TrialDescribed"], [TOOL])

    keeping_ids = replace(dialect, accepts_any_call_id=True)
    short_id = [CALL | {"tool_calls": [_TOOL_CALL | {"id": "1"}]}, RESULT, ANSWER]
    accepts_any_call_id = _renders(tokenizer, keeping_ids, short_id, _TOOL_USE_WORDS)

    text_and_call = [CALL | {"content": "TrialSaid"}]
    renders_text = _renders(tokenizer, dialect, text_and_call, ["TrialSaid", "TrialArgument"])

    second_call = tool_call(TOOL_NAME, {"key": "TrialSecond"}, "c00000001")
    two_calls = [CALL | {"tool_calls": [_TOOL_CALL, second_call]}, RESULT, RESULT, ANSWER]
    two_calls_words = ["TrialArgument", "TrialSecond", "TrialResult"]
    allows_parallel_calls = _renders(tokenizer, dialect, two_calls, two_calls_words)

    return replace(
        dialect,
        lists_tools=lists_tools,
        accepts_bare_schemas=lists_bare_schemas or not lists_tools,
        accepts_any_call_id=accepts_any_call_id,
        renders_text_with_calls=renders_text,
        allows_parallel_calls=allows_parallel_calls,
    )


def _reasoning_field(tokenizer: Any, dialect: Dialect) -> str | None:
    """Find the field whose reasoning the template renders before an answer, or else a call."""
    for last_turn, last_word in ((ANSWER, "TrialAnswer"), (CALL, "TrialArgument")):
        turns = [last_turn | {REASONING: "TrialReason"}]
        for field in REASONING_FIELDS:
            candidate = replace(dialect, reasoning_field=field)
            if _renders(tokenizer, candidate, turns, ["TrialReason", last_word], [TOOL]):
                return field
    mentions_think_tags = re.search("</?think>", str(tokenizer.chat_template))
    return INLINE if mentions_think_tags else None


def _renders(
    tokenizer: Any,
    dialect: Dialect,
    turns: Sequence[Message],
    words: Sequence[str],
    tools: Sequence[Any] = (),
) -> bool:
    """Whether ``words`` come out, in this order, when ``turns`` follow the trial question."""
    messages, schemas = dialect.arrange([QUESTION, *turns], tools)
    try:
        text = render(tokenizer, dialect.to_template_fields(messages), schemas, thinking=True)
    except TemplateError:
        return False
    return bool(re.search(".*".join(words), text, re.DOTALL))
