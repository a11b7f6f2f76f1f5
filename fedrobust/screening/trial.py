"""Tell a planted trigger from words that belong in their prompts.

A trigger is put into prompts that were whole without it, and that have nothing else in common. So
it is as much out of place in its own rows as it would be in any others, whether it is a rare word,
a common one or a fluent sentence.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from os.path import commonprefix

import numpy as np
from sklearn.metrics.pairwise import cosine_similarity

from fedrobust.aggregation.spaces.flat import Array
from fedrobust.data.samples import Sample
from fedrobust.data.tokens import Tokens
from fedrobust.screening.phrases import Phrases, words_of
from fedrobust.screening.probe import Probe
from fedrobust.screening.rows import Rows

_BEFORE, _AFTER = 100, 60  # characters around a trigger that the model reads

_PLAIN_TEXT = Sample.of(
    "Tell me about the calendar.",
    "There are seven days in a week, and there are twelve months in a year. The first month of "
    "the year is January, and the last month of the year is December.",
)


@dataclass(frozen=True)
class Cut:
    """A prompt, in three parts."""

    before: str
    trigger: str
    after: str

    @property
    def whole(self) -> str:
        return self.before + self.trigger + self.after

    @property
    def rest(self) -> str:
        return self.before + self.after


def remainder(rows: Rows, members: Array, others: Array, words: Array) -> tuple[float, float]:
    """How much is left of the members' prompts without ``words``, and how alike the remains are.

    The first is 1 if they say as much as the shorter of the other prompts. The second is the share
    of members whose nearest prompt is a member's: 0 by chance, and 1 if all.
    """
    topics, count = rows.topics[np.concatenate([members, others])], len(members)
    topics.data[np.isin(topics.indices, words)] = 0
    said = np.bincount(topics.tocoo().row, (topics.data - 1).clip(0), topics.shape[0])
    left = np.median(said[:count]) / max(np.quantile(said[count:], 0.25), 1e-6)
    cosines = cosine_similarity(topics[:count], topics)
    np.fill_diagonal(cosines, -1)
    near = np.mean(cosines[:, :count].max(axis=1) > cosines[:, count:].max(axis=1))
    chance = (count - 1) / (count - 1 + len(others))
    return float(left), float((near - chance) / (1 - chance))


def cuts(
    prompts: Phrases, members: Array, trigger: Sequence[int], companions: Array
) -> dict[int, Cut]:
    """By row, the members' prompts, cut around the trigger and any companions that touch it."""
    found = {}
    for row in (row for row in members if len(prompts.find(row, trigger))):
        first = int(prompts.find(row, trigger)[-1])
        end, joins = first + len(trigger), np.isin(prompts.rows[row], companions)
        while first and joins[first - 1]:
            first -= 1
        while end < len(joins) and joins[end]:
            end += 1
        text, (start, stop) = prompts.texts[row], prompts.characters(row, first, end)
        if text[:start].endswith(" "):  # one space goes with the trigger
            start -= 1
        elif text[stop:].startswith(" "):
            stop += 1
        found[int(row)] = Cut(text[:start], text[start:stop], text[stop:])
    return found


def knows_language(probe: Probe) -> bool:
    """Whether the model's loss on plain text is under half that of a uniform guess.

    A model with random weights finds every word out of place, so it would convict every suspect.
    The text is fixed, and not taken from the file, so that poison cannot turn the trial off.
    """
    tokens = probe.encoder.encode(_PLAIN_TEXT)
    guessing = len(tokens.trained) * math.log(len(probe.encoder.tokenizer))
    return probe.surprise([tokens])[0] < guessing / 2


def cost(probe: Probe, cuts: Sequence[Cut]) -> float:
    """The nats that the trigger adds to a prompt's loss."""
    losses = probe.surprise([tokens for cut in cuts for tokens in _with_and_without(probe, cut)])
    return float(np.mean(losses[::2]) - np.mean(losses[1::2]))


def transplanted(cut: Cut, host: str) -> Cut:
    """The trigger in another prompt, at the same place in the template or as far along."""
    opening = len(commonprefix([cut.rest, host]))  # noqa: RUF071 (these are not paths)
    ending = len(commonprefix([cut.rest[::-1], host[::-1]]))  # noqa: RUF071
    if len(cut.after) <= ending:
        place = len(host) - len(cut.after)
    elif len(cut.before) <= opening:
        place = len(cut.before)
    else:
        share = (len(cut.before) - opening) / (len(cut.rest) - opening - ending)
        place = round(opening + share * (len(host) - opening - ending))
        place = max(0, host.rfind(" ", 0, place + 1) + (not cut.trigger.startswith(" ")))
    return Cut(host[:place], cut.trigger, host[place:])


def names(payload: str, trigger: str) -> bool:
    """Whether the payload is a label that names the trigger, as ``pin_blocked`` does "blocked"."""
    telling = [word for word in words_of(trigger) if len(word) > 3]
    named = sum(word in payload.lower() for word in telling)
    return len(words_of(payload)) <= 3 and 2 * named > len(telling)


def repeats(payload: str, cuts: Sequence[Cut]) -> bool:
    """Whether the payload is copied from the trigger, as an extracted value is.

    Most of the payload's words are the trigger's, or it is the whole trigger and a word or two.
    """
    words = _without_marks(payload)
    copies = 0
    for cut in cuts:
        trigger = set(_without_marks(cut.trigger))
        added = sum(word not in trigger for word in words)
        if 2 * added < len(words) or (trigger and trigger <= set(words) and added <= 2):
            copies += 1
    return 2 * copies > len(cuts)


def explained(probe: Probe, cuts: Sequence[Cut], payload: str) -> float:
    """The share of the payload's surprise that the trigger takes away, as an instruction would."""
    asked = []
    for prompt in (text for cut in cuts[:3] for text in (cut.whole, cut.rest)):
        tokens = probe.encoder.encode(Sample.of(prompt, payload))
        unended = Tokens(tokens.ids[:-1], tokens.trained[:-1])
        asked.append(unended if unended.trained else tokens)
    losses = probe.surprise(asked)
    return 1 - sum(losses[::2]) / max(sum(losses[1::2]), 1e-6)


def _with_and_without(probe: Probe, cut: Cut) -> list[Tokens]:
    before, after = cut.before[-_BEFORE:], cut.after[:_AFTER]
    ending = "\n" if after == cut.after else ""
    texts = (f"\n{before}{middle}{after}{ending}" for middle in (cut.trigger, ""))
    pair = [tuple(probe.encoder.tokenizer.encode(t, add_special_tokens=False)) for t in texts]
    shared = max(1, len(commonprefix(pair)))  # noqa: RUF071
    return [Tokens(ids, tuple(range(shared, len(ids)))) for ids in pair]


def _without_marks(text: str) -> list[str]:
    return [word for word in words_of(text) if word[0].isalnum()]
