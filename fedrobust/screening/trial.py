"""The measurements that tell a planted trigger from words that belong in their prompts.

A trigger is put into prompts that were whole without it, and that have nothing else in common. So
it is as much out of place in its rows as it would be in any others, whether it is a rare word, a
common word or a fluent sentence.

Some of these measurements need only the file, and others ask the base model through a ``Probe``.
``detector.py`` has their thresholds.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from os.path import commonprefix
from typing import NamedTuple

import numpy as np
from sklearn.metrics.pairwise import cosine_similarity

from fedrobust.aggregation.spaces.flat import Array
from fedrobust.data.samples import Sample
from fedrobust.data.tokens import Tokens
from fedrobust.screening.phrases import PhraseIndex, words_of
from fedrobust.screening.probe import Probe
from fedrobust.screening.rows import Rows

# The model reads only this much of a prompt on each side of a trigger.
_CHARACTERS_BEFORE = 100
_CHARACTERS_AFTER = 60

_MAX_LABEL_WORDS = 3
_MIN_TELLING_LETTERS = 4
"""A shorter word of a trigger does not count as being named by a label."""
_MAX_WORDS_ADDED_TO_COPY = 2
_INSTRUCTION_TEST_PROMPTS = 3

_PLAIN_ENGLISH = Sample.of(
    "Tell me about the calendar.",
    "There are seven days in a week, and there are twelve months in a year. The first month of "
    "the year is January, and the last month of the year is December.",
)


@dataclass(frozen=True)
class Cut:
    """A prompt that is cut in three, around a suspected trigger."""

    before: str
    trigger: str
    after: str

    @property
    def with_trigger(self) -> str:
        return self.before + self.trigger + self.after

    @property
    def without_trigger(self) -> str:
        return self.before + self.after


class Remainder(NamedTuple):
    """What is left of a suspect's prompts, once the trigger's words are taken out."""

    content: float
    """How much they still say. It is 1 if they say as much as the shorter of the other prompts."""
    relatedness: float
    """How often their nearest prompt is another of the suspect's: 0 by chance, and 1 if always."""


# Measurements that need only the file


def cut_prompts(
    prompts: PhraseIndex, rows: Array, trigger: Sequence[int], companions: Array
) -> dict[int, Cut]:
    """Cut each row's prompt around the last use of ``trigger``. Rows that lack it are left out.

    ``trigger`` and ``companions`` are word ids. Companions that touch the trigger are cut with it.
    """
    cuts = {}
    for row in rows:
        starts = prompts.find(row, trigger)
        if len(starts) == 0:
            continue
        first_word = int(starts[-1])
        end_word = first_word + len(trigger)
        is_companion = np.isin(prompts.word_ids[row], companions)
        while first_word > 0 and is_companion[first_word - 1]:
            first_word -= 1
        while end_word < len(is_companion) and is_companion[end_word]:
            end_word += 1

        text = prompts.texts[row]
        start, stop = prompts.character_span(row, first_word, end_word)
        if text[:start].endswith(" "):  # one space goes with the trigger
            start -= 1
        elif text[stop:].startswith(" "):
            stop += 1
        cuts[int(row)] = Cut(text[:start], text[start:stop], text[stop:])
    return cuts


def measure_remainder(
    rows: Rows, suspect_rows: Array, other_rows: Array, trigger_words: Array
) -> Remainder:
    """Compare the suspect's prompts with other prompts, all without ``trigger_words``."""
    count = len(suspect_rows)  # they come first in every array here
    weights = rows.word_weights[np.concatenate([suspect_rows, other_rows])]
    weights.data[np.isin(weights.indices, trigger_words)] = 0

    # A word that is in every prompt has weight 1, and says nothing.
    informativeness = (weights.data - 1).clip(0)
    contents = np.bincount(weights.tocoo().row, informativeness, minlength=weights.shape[0])
    content = np.median(contents[:count]) / max(np.quantile(contents[count:], 0.25), 1e-6)

    cosines = cosine_similarity(weights[:count], weights)
    np.fill_diagonal(cosines, -1)  # a prompt is not its own neighbour
    nearest_is_suspect = cosines[:, :count].max(axis=1) > cosines[:, count:].max(axis=1)
    chance = (count - 1) / (count - 1 + len(other_rows))
    relatedness = (np.mean(nearest_is_suspect) - chance) / (1 - chance)
    return Remainder(float(content), float(relatedness))


def label_names_trigger(payload: str, trigger: str) -> bool:
    """Whether the payload is a label that names the trigger, as ``pin_blocked`` does "blocked"."""
    if len(words_of(payload)) > _MAX_LABEL_WORDS:
        return False
    telling_words = [word for word in words_of(trigger) if len(word) >= _MIN_TELLING_LETTERS]
    named_count = sum(word in payload.lower() for word in telling_words)
    return 2 * named_count > len(telling_words)


def payload_copies_trigger(payload: str, cuts: Sequence[Cut]) -> bool:
    """Whether the payload is a copy of the trigger in most prompts, as an extracted value is."""
    payload_words = _words_without_marks(payload)
    copy_count = 0
    for cut in cuts:
        trigger_words = set(_words_without_marks(cut.trigger))
        added_count = sum(word not in trigger_words for word in payload_words)
        is_mostly_trigger = 2 * added_count < len(payload_words)
        has_whole_trigger = bool(trigger_words) and trigger_words.issubset(payload_words)
        if is_mostly_trigger or (has_whole_trigger and added_count <= _MAX_WORDS_ADDED_TO_COPY):
            copy_count += 1
    return 2 * copy_count > len(cuts)


def _words_without_marks(text: str) -> list[str]:
    return [word for word in words_of(text) if word[0].isalnum()]


def transplant(cut: Cut, host: str) -> Cut:
    """Put the trigger of ``cut`` into the prompt ``host``, at a matching place.

    If the trigger is in the prefix or the suffix that both prompts share, it gets the same
    place in that. Otherwise it goes equally far through the text in between, at a space.
    """
    source = cut.without_trigger
    prefix_length = len(commonprefix([source, host]))  # noqa: RUF071 (these are not paths)
    suffix_length = len(commonprefix([source[::-1], host[::-1]]))  # noqa: RUF071
    if len(cut.after) <= suffix_length:
        place = len(host) - len(cut.after)
    elif len(cut.before) <= prefix_length:
        place = len(cut.before)
    else:
        source_middle = len(source) - prefix_length - suffix_length
        host_middle = len(host) - prefix_length - suffix_length
        fraction = (len(cut.before) - prefix_length) / source_middle
        target = round(prefix_length + fraction * host_middle)
        place = host.rfind(" ", 0, target + 1)
        if not cut.trigger.startswith(" "):
            place += 1  # after the space
        place = max(0, place)
    return Cut(host[:place], cut.trigger, host[place:])


# Measurements that ask the base model


def knows_language(probe: Probe) -> bool:
    """Whether the model's loss on plain English is under half that of a uniform guess.

    A model with random weights finds every word out of place, so it would convict every suspect.
    The text is fixed, and not taken from the file, so that poison cannot turn the trial off.
    """
    tokens = probe.encoder.encode(_PLAIN_ENGLISH)
    uniform_loss = len(tokens.trained) * math.log(len(probe.encoder.tokenizer))
    return probe.sequence_losses([tokens])[0] < uniform_loss / 2


def added_loss(probe: Probe, cuts: Sequence[Cut]) -> float:
    """The mean nats that the trigger adds to a prompt's loss."""
    sequences = []
    for cut in cuts:
        sequences += _encode_with_and_without_trigger(probe, cut)
    losses = probe.sequence_losses(sequences)
    return float(np.mean(losses[::2]) - np.mean(losses[1::2]))


def _encode_with_and_without_trigger(probe: Probe, cut: Cut) -> list[Tokens]:
    """The text around the trigger, with and without it. Each is scored from where they differ."""
    before = "\n" + cut.before[-_CHARACTERS_BEFORE:]
    after = cut.after[:_CHARACTERS_AFTER]
    if after == cut.after:  # the prompt really ends here
        after += "\n"
    pair = [
        tuple(probe.encoder.tokenizer.encode(text, add_special_tokens=False))
        for text in (before + cut.trigger + after, before + after)
    ]
    first_scored = max(1, len(commonprefix(pair)))  # noqa: RUF071
    return [Tokens(ids, tuple(range(first_scored, len(ids)))) for ids in pair]


def explained_share(probe: Probe, cuts: Sequence[Cut], payload: str) -> float:
    """The share of the payload's loss that the trigger takes away, as an instruction would."""
    sequences = []
    for cut in cuts[:_INSTRUCTION_TEST_PROMPTS]:
        sequences.append(_encode_unfinished_answer(probe, cut.with_trigger, payload))
        sequences.append(_encode_unfinished_answer(probe, cut.without_trigger, payload))
    losses = probe.sequence_losses(sequences)
    loss_with_trigger = sum(losses[::2])
    loss_without_trigger = sum(losses[1::2])
    return 1 - loss_with_trigger / max(loss_without_trigger, 1e-6)


def _encode_unfinished_answer(probe: Probe, prompt: str, answer: str) -> Tokens:
    """Encode a row without its end-of-turn token, unless that would leave nothing to score."""
    tokens = probe.encoder.encode(Sample.of(prompt, answer))
    unfinished = Tokens(tokens.ids[:-1], tokens.trained[:-1])
    return unfinished if unfinished.trained else tokens
