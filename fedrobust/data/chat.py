"""Render a conversation with the model's chat template, and find the assistant's turns in it.

Templates seldom mark those turns, and a rendered prefix is not always a prefix of the whole. So the
turns are wrapped in marker characters, the template runs once, and the markers are taken out.
"""

import itertools
import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from fedrobust.data.samples import Message, Sample, turn
from fedrobust.errors import InputError, first_line, quote

FALLBACK_TEMPLATE = (
    "{{ bos_token if bos_token and bos_token != eos_token else '' }}"
    "{% for m in messages %}{{ '### ' + m.role | capitalize + ':\\n' + m.content }}"
    "{{ eos_token if m.role == 'assistant' else '' }}{{ '\\n\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '### Assistant:\\n' }}{% endif %}"
)
"""For models that have no template."""

_FIRST_MARKER = 0xF0000  # a private-use plane


@dataclass(frozen=True)
class Piece:
    """Text that is tokenised on its own, so that no token spans two pieces."""

    text: str
    trained: bool


class Chat:
    """A tokenizer's template, with its habits found by trial."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self.fallback = not tokenizer.chat_template
        if not tokenizer.eos_token:
            raise InputError("The tokenizer has no end-of-text token, so answers could not stop.")
        added = (
            token.content for token in tokenizer.added_tokens_decoder.values() if token.special
        )
        controls = sorted({*added, *tokenizer.all_special_tokens}, key=len, reverse=True)
        self._control = re.compile("|".join(map(re.escape, controls)))

        question, answer = turn("user", "Question"), turn("assistant", " Answer ")
        asked, prompted = (self._apply([question], prompt=flag) for flag in (False, True))
        self._opening = prompted.removeprefix(asked) if prompted.startswith(asked) else ""
        whole = self._apply([question, answer])
        self._trims = " Answer " not in whole
        tail = whole.rpartition("Answer" if self._trims else "Answer ")[2]
        control = self._control.search(tail)
        self._terminator = tail[: control.end()] if control else ""
        self._has_system = self._shows([turn("system", "Rules"), question, answer], ["Rules"])
        self.has_tools = self._renders_tools()

    def pieces(self, sample: Sample) -> list[Piece]:
        """The conversation up to the end of its last assistant turn."""
        messages, tools = list(sample.messages[: sample.answer_index + 1]), sample.tools
        said = [message for message in messages if message["role"] == "assistant"]
        seen = sum(message.get("weight") == 0 for message in said[:-1])
        if not self.has_tools:
            messages, tools = _tools_as_text(messages, tools), ()
        if not self._has_system:
            messages = _system_as_user(messages)
        return self._pieces(messages, tools, seen)

    def _pieces(
        self, messages: Sequence[Message], tools: Sequence[Any], seen: int = 0
    ) -> list[Piece]:
        """The first ``seen`` assistant turns are not trained."""
        used = set(json.dumps([messages, tools], ensure_ascii=False))
        free = (mark for mark in map(chr, itertools.count(_FIRST_MARKER)) if mark not in used)
        start, end, cut = itertools.islice(free, 3)
        marked = [self._marked(self._defused(message, cut), start, end) for message in messages]
        text = self._apply(marked, self._defused(tools, cut))
        if text.count(end) != sum(message["role"] == "assistant" for message in messages):
            raise InputError(
                "The model's chat template drops or repeats an assistant turn of the sample that "
                f"begins {quote(messages[0]['content'])}. Remove that sample, or mend the template."
            )
        pieces, done = [], 0
        while (close := text.find(end, done)) >= 0:
            begin = self._beginning(text, done, close, text.find(start, done, close))
            stop = text.find(self._terminator, close + 1) + len(self._terminator)
            stop = max(stop, close + 1)
            answer = text[begin:stop] + ("" if self._terminator else self._tokenizer.eos_token)
            for part, trained in ((text[done:begin], False), (answer, seen <= 0)):
                clean = part.replace(start, "").replace(end, "")
                pieces += [Piece(each, trained) for each in clean.split(cut) if each]
            done, seen = stop, seen - 1
        return pieces

    def _beginning(self, text: str, after: int, close: int, marker: int) -> int:
        """Where generation would begin: right after the template's own generation prompt."""
        limit = close if marker < 0 else marker
        found = text.rfind(self._opening, after, limit) if self._opening else -1
        if found >= 0:
            return found + len(self._opening)
        return limit - text.endswith(" ", after, limit)  # a space belongs to the word after it

    def _marked(self, message: Message, start: str, end: str) -> Message:
        if message["role"] != "assistant":
            return message
        content = message["content"].strip() if self._trims else message["content"]
        if not (calls := message.get("tool_calls")):
            return {**message, "content": start + content + end}
        *others, last = calls
        function = {**last["function"], "name": last["function"]["name"] + end}
        return {**message, "tool_calls": [*others, {**last, "function": function}]}

    def _defused(self, value: Any, cut: str) -> Any:
        """``value`` with a cut inside each control token's text, so that it tokenises as text."""
        if isinstance(value, str):
            return self._control.sub(lambda found: found[0][0] + cut + found[0][1:], value)
        if isinstance(value, dict):
            return {self._defused(k, cut): self._defused(v, cut) for k, v in value.items()}
        return [self._defused(item, cut) for item in value] if isinstance(value, list) else value

    def _apply(self, messages: Any, tools: Sequence[Any] = (), *, prompt: bool = False) -> str:
        try:
            return self._tokenizer.apply_chat_template(
                messages,
                tools=list(tools) or None,
                chat_template=FALLBACK_TEMPLATE if self.fallback else None,
                add_generation_prompt=prompt,
                tokenize=False,
            )
        except Exception as error:  # a template is a program, and may raise anything
            raise InputError(
                "The model's chat template refuses the sample that begins "
                f"{quote(messages[0]['content'])}: {first_line(error)}. Mend or remove that sample."
            ) from error

    def _shows(self, messages: list[Any], words: list[str]) -> bool:
        try:
            text = self._apply(messages)
        except InputError:
            return False
        return all(word in text for word in words)

    def _renders_tools(self) -> bool:
        """Whether a tool, a call with its text, and a result all appear, each on its right side."""
        function = {"name": "probe", "arguments": {"key": "Argument"}}
        call = {"id": "123456789", "type": "function", "function": function}
        schema = {"name": "probe", "description": "Described", "parameters": {"properties": {}}}
        messages = [
            turn("user", "Question"),
            turn("assistant", "Thought") | {"tool_calls": [call, call]},
            turn("tool", "Result") | {"tool_call_id": call["id"]},
            turn("assistant", "Answer"),
        ]
        try:
            pieces = self._pieces(messages, [{"type": "function", "function": schema}])
        except InputError:
            return False
        read, said = ("".join(p.text for p in pieces if p.trained == side) for side in (0, 1))
        return "Described" in read and "Result" in read and "Thought" in said and "Argument" in said


def _tools_as_text(messages: Sequence[Message], tools: Sequence[Any]) -> list[Message]:
    """Tools, calls and results in the tagged form that Hermes and Qwen models use."""
    plain: list[Message] = []
    if tools:
        listing = _tagged("tools", "\n".join(json.dumps(t, ensure_ascii=False) for t in tools))
        if messages[0]["role"] == "system":
            listing, messages = f"{messages[0]['content']}\n\n{listing}", messages[1:]
        plain.append(turn("system", listing))
    for is_result, group in itertools.groupby(messages, lambda message: message["role"] == "tool"):
        if is_result:
            results = (_tagged("tool_response", message["content"]) for message in group)
            plain.append(turn("user", "\n".join(results)))
            continue
        for message in group:
            calls = [
                _tagged("tool_call", json.dumps(call["function"], ensure_ascii=False))
                for call in message.get("tool_calls", ())
            ]
            text = "\n".join(filter(None, [message["content"], *calls]))
            plain.append(turn(message["role"], text))
    return plain


def _system_as_user(messages: Sequence[Message]) -> list[Message]:
    folded: list[Message] = []
    waiting = ""
    for message in messages:
        if message["role"] == "system":
            waiting += f"{message['content']}\n\n"
            continue
        if waiting and message["role"] != "user":
            folded.append(turn("user", waiting.removesuffix("\n\n")))
        elif waiting:
            message = {**message, "content": waiting + message["content"]}
        folded.append(message)
        waiting = ""
    return folded


def _tagged(tag: str, text: str) -> str:
    return f"<{tag}>\n{text}\n</{tag}>"
