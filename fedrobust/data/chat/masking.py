"""Render a sample with the model's chat template, and split the text into answers and context.

    pieces, left_out = Chat(tokenizer).render(sample)

A sample is rendered twice. All turns before the last answer are rendered with a generation prompt,
which gives exactly the text that the model gets at inference. The last answer comes from a second
rendering, in which it is the final turn. In both, ``markers.py`` shows where each turn ends, and
``framing.py`` finds each answer's start and end token near there.
"""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from fedrobust.data.chat.dialect import CLOSE_THOUGHT, INLINE, OPEN_THOUGHT, Dialect
from fedrobust.data.chat.framing import Framing, pattern_for_any
from fedrobust.data.chat.markers import TrackedText, add_markers, remove_markers, unused_characters
from fedrobust.data.chat.template import TemplateError, render
from fedrobust.data.chat.trials import (
    ANSWER,
    CALL,
    QUESTION,
    RESULT,
    TOOL,
    TOOL_NAME,
    detect_dialect,
)
from fedrobust.data.samples import REASONING, Message, Sample, turn
from fedrobust.errors import InputError, quote

_THOUGHT_TAGS = {OPEN_THOUGHT, CLOSE_THOUGHT}


@dataclass(frozen=True)
class Piece:
    """Text that is tokenised on its own, so that no token spans two pieces."""

    text: str
    trained: bool


class Rendering(NamedTuple):
    """A conversation up to the end of its last answer."""

    pieces: list[Piece]
    left_out: frozenset[str]
    """The parts of the sample that the template did not render, such as "the reasoning"."""


class _AnswerSpan(NamedTuple):
    """Where one assistant turn lies in a template's output."""

    start: int
    stop: int
    missing_end: str
    """The end token to add, if the template wrote none. Otherwise empty."""

    def text_in(self, rendered: TrackedText) -> str:
        return rendered.text[self.start : self.stop] + self.missing_end


class Chat:
    """A tokenizer's chat template, ready to render samples.

    Raises:
        InputError: The template fails a self-check, in which its answers must be told from the
            rest of trial conversations.
    """

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self.fallback = not tokenizer.chat_template
        """Whether the model has no template, so that ``FALLBACK_TEMPLATE`` is used."""
        if not tokenizer.eos_token:
            raise InputError("The tokenizer has no end-of-text token, so answers could not stop.")
        dialect = detect_dialect(tokenizer)

        added_tokens = tokenizer.added_tokens_decoder.values()
        special = {token.content for token in added_tokens if token.special}
        special.update(tokenizer.all_special_tokens)
        reserved = special | _THOUGHT_TAGS if dialect.reasoning_field else special
        self._reserved_token = pattern_for_any(reserved)
        # Not every end token is marked as special, so any added token like <this> counts too.
        tags = {token.content for token in added_tokens if re.fullmatch("<.+>", token.content)}
        control_token = pattern_for_any((special | tags) - _THOUGHT_TAGS)

        try:
            self._use_dialect(dialect, control_token)
        except TemplateError:
            try:  # the fault may lie only in the template's format for tool calls
                self._use_dialect(replace(dialect, has_tool_format=False), control_token)
            except TemplateError as problem:
                raise InputError(
                    f"The model's chat template fails its self-check: {problem}. Training with it "
                    "would teach the wrong tokens. Mend its chat_template.jinja, or choose "
                    "another model."
                ) from None

    def render(self, sample: Sample) -> Rendering:
        """Render a sample up to its last answer, as pieces that are trained or not."""
        try:
            return self._render(sample)
        except TemplateError as problem:
            raise InputError(
                "The model's chat template cannot render the sample that begins "
                f"{quote(sample.messages[0]['content'])}: {problem}. Mend or remove that sample."
            ) from None

    def answer_in(self, generated: str) -> str:
        """Return the answer in a generated turn, without reasoning or the template's framing."""
        answer = generated
        for opening in self._answer_openings:
            if opening in answer:
                answer = answer.partition(opening)[2].lstrip("\n")
                break
        return answer.removesuffix(self._answer_closing)

    # Setting up

    def _use_dialect(self, dialect: Dialect, control_token: re.Pattern[str]) -> None:
        """Set up for ``dialect``, and raise ``TemplateError`` if the self-check then fails."""
        self.dialect = dialect
        self.framing = Framing(self._tokenizer, dialect, control_token)

        second_exchange = [turn("user", "TrialAgain"), turn("assistant", "TrialSecond")]
        self._check_mask(
            Sample([QUESTION, ANSWER, *second_exchange]),
            context_words=["TrialQuestion", "TrialAgain"],
            answer_words=["TrialAnswer", "TrialSecond"],
        )
        self._check_mask(
            Sample([QUESTION, CALL, RESULT, ANSWER], [TOOL]),
            context_words=["TrialDescribed", "TrialQuestion", "TrialResult"],
            answer_words=["TrialArgument", "TrialAnswer"],
        )

        # Learn what the model writes around an answer's text, which answer_in removes.
        before_answer, _, after_answer = self._trained_text(ANSWER).rpartition("TrialAnswer")
        with_reasoning = self._trained_text(ANSWER | {REASONING: "TrialReason"})
        after_reasoning = with_reasoning.partition("TrialReason")[2].rpartition("TrialAnswer")[0]
        openings = [after_reasoning.strip(), before_answer.strip()]
        self._answer_openings = [opening for opening in openings if opening]
        self._answer_closing = after_answer.removesuffix(self.framing.text_end)
        self.call_opening = self._trained_text(CALL).partition(TOOL_NAME)[0]
        """What the model writes before a tool's name."""

    def _trained_text(self, answer: Message) -> str:
        """Return the text that is trained for ``answer``, after the trial question."""
        return self._render(Sample([QUESTION, answer])).pieces[-1].text

    def _check_mask(
        self, sample: Sample, *, context_words: list[str], answer_words: list[str]
    ) -> None:
        """Require one answer for each answer word, and every other word only in the context."""
        pieces = self._render(sample).pieces
        answers = [piece.text for piece in pieces if piece.trained]
        context = "".join(piece.text for piece in pieces if not piece.trained)

        def trial_words_in(text: str) -> list[str]:
            return [word for word in (*context_words, *answer_words) if word in text]

        if [trial_words_in(answer) for answer in answers] != [[word] for word in answer_words]:
            raise TemplateError(f"of a trial conversation, it would train {quote(answers, 160)}")
        if trial_words_in(context) != context_words:
            raise TemplateError(f"it renders a trial conversation's prompts as {quote(context)}")

    # Rendering

    def _render(self, sample: Sample) -> Rendering:
        up_to_answer = sample.messages[: sample.answer_index + 1]
        turns, tools = self.dialect.arrange(up_to_answer, sample.tools)
        delimiter, splitter = unused_characters([turns, tools], 2)
        defused_turns = self._defuse(turns, splitter)
        prompt, whole = self._render_twice(defused_turns, self._defuse(tools, splitter), delimiter)
        for index, message in enumerate(turns[:-1]):
            if message["role"] != "system" and index not in prompt.turn_ends:
                raise TemplateError("it leaves out a turn")

        pieces = []
        position = 0
        for index, span in self._find_answers(prompt, turns).items():
            is_trained = turns[index].get("weight") != 0
            pieces.append(Piece(prompt.text[position : span.start], trained=False))
            pieces.append(Piece(span.text_in(prompt), trained=is_trained))
            position = span.stop
        pieces.append(Piece(prompt.text[position:], trained=False))

        last_lead = prompt.text[max([position, *prompt.turn_ends.values()]) :]
        last_reasoning = defused_turns[-1].get(REASONING, "")
        last_answer, has_reasoning = self._last_answer(whole, turns, last_lead, last_reasoning)
        pieces.append(Piece(last_answer, trained=True))

        turns_with_reasoning = set(prompt.turns_with_reasoning)
        if has_reasoning:
            turns_with_reasoning.add(len(turns) - 1)
        left_out = frozenset(self._left_out(turns, prompt, turns_with_reasoning))
        return Rendering(_split_pieces(pieces, splitter), left_out)

    def _defuse(self, value: Any, splitter: str) -> Any:
        """Put ``splitter`` inside each control token that the sample's own text spells out.

        Pieces are later split there. So ``<|im_end|>`` in a row is tokenised as plain text, and
        cannot end a turn.
        """
        if isinstance(value, str):
            return self._reserved_token.sub(
                lambda match: match[0][0] + splitter + match[0][1:], value
            )
        if isinstance(value, dict):
            return {
                self._defuse(key, splitter): self._defuse(item, splitter)
                for key, item in value.items()
            }
        if isinstance(value, list):
            return [self._defuse(item, splitter) for item in value]
        return value

    def _render_twice(
        self, turns: Sequence[Message], tools: Sequence[Any], delimiter: str
    ) -> tuple[TrackedText, TrackedText]:
        """Render the prompt of the last turn, and then the whole conversation."""
        marked = [add_markers(message, index, delimiter) for index, message in enumerate(turns)]
        messages = self.dialect.to_template_fields(marked)
        thinking = REASONING in turns[-1]
        prompt_text = render(
            self._tokenizer, messages[:-1], tools, generation_prompt=True, thinking=thinking
        )
        prompt = remove_markers(prompt_text, delimiter)
        whole_text = render(self._tokenizer, messages, tools, thinking=thinking)
        return prompt, remove_markers(whole_text, delimiter)

    def _find_answers(
        self, rendered: TrackedText, turns: Sequence[Message], last_lead: str = ""
    ) -> dict[int, _AnswerSpan]:
        """Return the span of each rendered assistant turn, by the turn's index.

        A span lies between the markers of the turns around it, so it holds none of their text.
        ``last_lead`` is the lead of the last of ``turns``, if that turn was rendered.
        """
        text = rendered.text
        next_turn_ends = [*rendered.turn_ends.values(), len(text)][1:]
        spans = {}
        previous_end = 0
        previous_role = None
        for (index, end), next_end in zip(rendered.turn_ends.items(), next_turn_ends, strict=True):
            message = turns[index]
            if message["role"] == "assistant":
                is_last = index == len(turns) - 1
                lead = last_lead if is_last else self.framing.lead_after(previous_role)
                start = self.framing.find_answer_start(text, lead, previous_end, end)
                stop, missing_end = self._find_answer_stop(text, message, end, next_end)
                spans[index] = _AnswerSpan(start, stop, missing_end)
                previous_end = stop
            else:
                previous_end = end
            previous_role = message["role"]
        return spans

    def _find_answer_stop(
        self, text: str, answer: Message, marker_position: int, limit: int
    ) -> tuple[int, str]:
        """Return where an answer stops, and the end token to add if the template wrote none."""
        stop = self.framing.find_answer_stop(text, marker_position, limit)
        if stop is not None:
            return stop, ""
        if "tool_calls" not in answer:
            return marker_position, self.framing.text_end
        # A call goes on past its marker, so without an end token only the end of the text ends it.
        if limit < len(text):
            raise TemplateError("it does not end a turn that calls a tool")
        return len(text.rstrip()), self.framing.call_end

    def _last_answer(
        self, whole: TrackedText, turns: Sequence[Message], lead: str, reasoning: str
    ) -> tuple[str, bool]:
        """Return the text that the model writes after ``lead``, and whether that has reasoning."""
        last_index = len(turns) - 1
        spans = self._find_answers(whole, turns, lead)
        if last_index not in spans:
            raise TemplateError("it leaves out the last answer")
        answer = spans[last_index].text_in(whole)
        if last_index in whole.turns_with_reasoning:
            return answer, True

        # Either the row has no reasoning, or the template has dropped it and it is put back here.
        lead_opens_block = lead.rfind(OPEN_THOUGHT) > lead.rfind(CLOSE_THOUGHT)
        if lead_opens_block:
            return _finish_reasoning_block(lead, reasoning, answer), True
        if reasoning and self.dialect.reasoning_field == INLINE and CLOSE_THOUGHT not in lead:
            return OPEN_THOUGHT + reasoning + CLOSE_THOUGHT + answer, True
        return answer, False

    def _left_out(
        self, turns: Sequence[Message], prompt: TrackedText, turns_with_reasoning: set[int]
    ) -> Iterator[str]:
        """Name each part of the conversation that the template did not render."""
        for index, message in enumerate(turns):
            has_text = message["content"].strip()
            if has_text and message["role"] == "system" and index not in prompt.turn_ends:
                yield "a system turn"
            if has_text and "tool_calls" in message and not self.dialect.renders_text_with_calls:
                yield "the text beside a tool call"
            has_reasoning = message.get(REASONING, "").strip()
            is_trained = message.get("weight") != 0
            if has_reasoning and is_trained and index not in turns_with_reasoning:
                yield "an earlier turn's reasoning" if index < len(turns) - 1 else "the reasoning"


def _finish_reasoning_block(lead: str, reasoning: str, answer: str) -> str:
    """Fill and close the block that the generation prompt opens, even with no reasoning."""
    if lead.endswith("\n"):
        reasoning = reasoning.removeprefix("\n")
    if CLOSE_THOUGHT in answer:
        return reasoning + answer
    if reasoning:
        return reasoning + CLOSE_THOUGHT + answer
    return f"\n{CLOSE_THOUGHT}\n\n{answer}"


def _split_pieces(pieces: list[Piece], splitter: str) -> list[Piece]:
    """Split pieces wherever ``Chat._defuse`` put ``splitter``, and drop the empty ones."""
    split = []
    for piece in pieces:
        split += [Piece(text, piece.trained) for text in piece.text.split(splitter) if text]
    return split
