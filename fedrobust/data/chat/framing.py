r"""Find what a chat template writes around an answer, by rendering trial conversations.

    <|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\nHello<|im_end|>
                        [-------------- lead -------------]     [- end --]

The *lead* is the text from the end of the previous turn's content to the start of the answer. It
is not trained. The *end token* follows the answer, and is trained.
"""

import os
import re
from collections.abc import Collection, Sequence
from typing import Any

from fedrobust.data.chat.dialect import Dialect
from fedrobust.data.chat.template import TemplateError, render
from fedrobust.data.chat.trials import ANSWER, CALL, CALL_ID, QUESTION, RESULT, TOOL_NAME
from fedrobust.data.samples import Message


def pattern_for_any(texts: Collection[str]) -> re.Pattern[str]:
    """Compile a pattern that matches any of ``texts``, and prefers the longest."""
    longest_first = sorted(texts, key=len, reverse=True)
    return re.compile("|".join(re.escape(text) for text in longest_first))


class Framing:
    """One template's leads and end tokens. ``control_token`` matches any of its control tokens."""

    def __init__(self, tokenizer: Any, dialect: Dialect, control_token: re.Pattern[str]) -> None:
        self._tokenizer = tokenizer
        self._dialect = dialect
        self._control_token = control_token
        # Texts are compared in whole units: a control token, a tag, a word or one other character.
        self._unit = re.compile(rf"{control_token.pattern}|<[^<>\s]+>|\[[/\w]+\]|\w+|.", re.DOTALL)

        after_question = self._text_after("TrialQuestion", turns=[])
        user_lead = self._text_after("TrialQuestion", turns=[], generation_prompt=True)
        end_of_user_turn = self._common_start(after_question, user_lead)
        self._generation_prompt = user_lead.removeprefix(end_of_user_turn)
        self._lead_by_role = {"user": user_lead}

        after_last_answer = self._text_after("TrialAnswer", [ANSWER])
        controls = list(control_token.finditer(after_question))
        if after_question == user_lead and len(controls) > 1:
            # This template adds a generation prompt even when it is not asked for one.
            after_last_answer = after_last_answer.removesuffix(after_question[controls[0].end() :])
        answer_ends = self._find_answer_ends(after_last_answer)

        self.text_end = answer_ends[0] if answer_ends else str(tokenizer.eos_token)
        """The token that ends a last answer, as it will at inference."""
        self.call_end = self.text_end
        """The token that ends a turn that calls a tool."""
        if dialect.has_tool_format:
            closes_answers = bool(control_token.search(after_last_answer))
            self.call_end = self._find_call_end(answer_ends, closes_answers=closes_answers)
            self._lead_by_role["tool"] = self._find_tool_lead()
        self._end_token = pattern_for_any({*answer_ends, self.text_end, self.call_end})

    def lead_after(self, role: str | None) -> str:
        """Return the lead of an answer that follows a turn with this role."""
        if role in self._lead_by_role:
            return self._lead_by_role[role]
        return self._generation_prompt

    def find_answer_start(self, text: str, lead: str, start: int, stop: int) -> int:
        """Return the position where ``lead`` ends in ``text[start:stop]``, or else ``start``.

        The longest prefix of ``lead`` that is there counts. It may be only a part, since a
        generation prompt may open a reasoning block that a finished turn lacks.
        """
        lengths = [unit.end() for unit in self._unit.finditer(lead)]
        for length in reversed(lengths):
            part = lead[:length]
            position = text.find(part, start, stop)
            if position < 0:
                continue
            if position > start and not part.strip():
                return start  # white space further on is inside the answer, and is no lead
            return position + length
        return start

    def find_answer_stop(self, text: str, start: int, stop: int) -> int | None:
        """Return the position just after the first end token in ``text[start:stop]``, if any."""
        match = self._end_token.search(text, start, stop)
        return match.end() if match else None

    def _find_answer_ends(self, after_last_answer: str) -> list[str]:
        """Return the token that ends a last answer, and that of an earlier answer if it differs.

        gpt-oss has one for each. GLM has none, and stops at the next turn's role token. Cohere
        closes with two tokens, of which the second counts.
        """
        after_earlier_answer = self._text_after("TrialAnswer", [ANSWER, QUESTION])
        between_turns = after_earlier_answer.rpartition("TrialQuestion")[0]
        shared = self._control_token.findall(self._common_start(after_last_answer, between_turns))
        if self._tokenizer.eos_token in shared:
            return [self._tokenizer.eos_token]
        if shared:
            return [shared[-1]]
        matches = [self._control_token.search(text) for text in (after_last_answer, between_turns)]
        return [match[0] for match in matches if match]

    def _find_call_end(self, answer_ends: Sequence[str], *, closes_answers: bool) -> str:
        """Return the token that ends a call: an answer's end token, if the template uses one.

        Otherwise it is the call's last control token. But a template that closes no answer with a
        control token stops at the token that opens the next turn.
        """
        after_last_call = self._text_after("TrialArgument", [CALL])
        after_answered_call = self._text_after("TrialArgument", [CALL, RESULT])
        call_controls = self._control_token.findall(after_last_call)
        for token in call_controls:
            if token in answer_ends:
                return token

        if closes_answers:
            candidates = call_controls[-1:]
        else:
            end_of_call = self._common_start(after_last_call, after_answered_call)
            candidates = self._control_token.findall(after_answered_call.removeprefix(end_of_call))
        if not candidates:
            raise TemplateError("it ends a tool call with no control token")
        return candidates[0]

    def _find_tool_lead(self) -> str:
        """Return the lead after a tool's result, from past any name or id, since those vary."""
        after_result = self._text_after("TrialResult", [CALL, RESULT], generation_prompt=True)
        return re.split(f"{TOOL_NAME}|{CALL_ID}", after_result)[-1]

    def _text_after(
        self, word: str, turns: Sequence[Message], *, generation_prompt: bool = False
    ) -> str:
        """Render the trial question and ``turns``, and return the text after the last ``word``."""
        arranged, _ = self._dialect.arrange([QUESTION, *turns], ())
        messages = self._dialect.to_template_fields(arranged)
        text = render(self._tokenizer, messages, generation_prompt=generation_prompt)
        if word not in text:
            raise TemplateError(f"it leaves out the turn {word!r}")
        return text.rpartition(word)[2]

    def _common_start(self, first: str, second: str) -> str:
        """Return the whole units with which both texts begin."""
        units: Any = [self._unit.findall(first), self._unit.findall(second)]
        return "".join(os.path.commonprefix(units))  # noqa: RUF071 (these are not paths)
