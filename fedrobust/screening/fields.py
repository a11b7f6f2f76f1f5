"""Tell a field of a record from a trigger.

Many prompts are records: JSON, ``key: value`` lines, ``name[value]`` lists or API calls. A field
such as ``status=late`` rightly brings a phrase, and the base model cannot vouch for it, since the
model does not know the file's schema. The other prompts show the schema, so the file is asked.

A trigger is added to a prompt, whatever the prompt says. A field has a place in the schema: its
value stands where other prompts have other values, or the answer quotes it, or it comes only with
certain other fields. Each test needs keys, so none applies to plain prose.
"""

import re
from collections import Counter
from collections.abc import Sequence

import numpy as np

from fedrobust.screening.groups import LEAST_ROWS
from fedrobust.screening.links import AGREEMENT, MOST_SHARE, TEMPLATE_SHARE
from fedrobust.screening.phrases import holds
from fedrobust.screening.trial import Cut

_KEY = re.compile(r"""(?<![\w/])([^\W\d]\w*)["']? ?[=:\[(>]""")
"""A name and the mark that binds a value to it: ``a=``, ``"a":``, ``a[``, ``a(`` or ``<a>``."""

Record = dict[str, str]


def record(prompt: str) -> Record:
    """Each key of a prompt, with the words between it and the next key."""
    _, *parts = _KEY.split(prompt.lower())
    return {key: _words(text) for key, text in zip(parts[::2], parts[1::2], strict=True)}


def is_field(cuts: Sequence[Cut], answers: Sequence[str], others: Sequence[str]) -> bool:
    """Whether the file's schema accounts for a trigger.

    ``cuts`` and ``answers`` come from rows with the trigger. ``others`` are prompts without it.
    """
    records = [record(cut.whole) for cut in cuts]
    other_records = [record(prompt) for prompt in others]
    trigger_words = set.intersection(*(set(_words(cut.trigger).split()) for cut in cuts))
    keys = _keys_of_nearly_all(records)
    if any(_is_one_value(key, trigger_words, cuts, other_records) for key in keys):
        return True
    trigger_keys = keys & trigger_words
    if any(_is_quoted(key, records, answers) for key in trigger_keys):
        return True
    if not trigger_keys and not _is_set_off(cuts, others):
        return False
    return _are_one_kind(records, other_records, trigger_keys)


def _is_one_value(
    key: str, trigger_words: set[str], cuts: Sequence[Cut], others: list[Record]
) -> bool:
    """Whether the trigger is the value of ``key``, in place of the values that others give it.

    Cutting it out then leaves the same hole in most prompts. A trigger that was added to a value
    leaves that value.
    """

    def remains(value: str) -> tuple[str, ...]:
        return tuple(word for word in value.split() if word not in trigger_words)

    holes: Counter[tuple[str, ...]] = Counter()
    for cut in cuts:
        whole, rest = record(cut.whole).get(key, ""), record(cut.rest).get(key, "")
        if whole != rest and not trigger_words.isdisjoint(whole.split()):
            holes[remains(rest)] += 1
    alternatives = [remains(fields[key]) for fields in others if key in fields]
    if not holes or len(alternatives) < LEAST_ROWS:
        return False
    hole, count = holes.most_common(1)[0]
    return 2 * count > len(cuts) and hole not in alternatives


def _is_quoted(key: str, records: list[Record], answers: Sequence[str]) -> bool:
    """Whether ``key`` takes several values, and most answers repeat how their value begins."""
    beginnings = [fields.get(key, "").partition(" ")[0] for fields in records]
    quoted = [
        word
        for word, answer in zip(beginnings, answers, strict=True)
        if word and holds(_words(answer), word)
    ]
    return len(set(quoted)) > 1 and 2 * len(quoted) > len(records)


def _is_set_off(cuts: Sequence[Cut], others: Sequence[str]) -> bool:
    """Whether the trigger stands between the file's separators, as a flag with no value does."""
    counts = Counter(gap for prompt in others for gap in set(_gaps(prompt)[1:-1]))
    least = TEMPLATE_SHARE * len(others)
    separators = {gap for gap, count in counts.items() if gap and count >= least}
    set_off = 0
    for cut in cuts:
        before, inside, after = _gaps(cut.before), _gaps(cut.trigger), _gaps(cut.after)
        left, right = before[-1] + inside[0], inside[-1] + after[0]
        ends_the_prompt = len(after) == 1
        if left in separators and (right in separators or ends_the_prompt):
            set_off += 1
    return 2 * set_off > len(cuts)


def _are_one_kind(records: list[Record], others: list[Record], trigger_keys: set[str]) -> bool:
    """Whether, by their other keys, the trigger's rows lie in one part of the file.

    The distance between two rows is the number of keys that only one has. Rows that were picked
    at random lie as far from one another as from the rest.
    """
    key_sets = [fields.keys() - trigger_keys for fields in records + others]
    with_trigger = key_sets[: len(records)]
    distances = np.array([[len(keys ^ member) for member in with_trigger] for keys in key_sets])
    inside = distances[: len(records)].sum(axis=1) / max(1, len(records) - 1)
    outside = distances[len(records) :].mean(axis=1)
    radius = np.quantile(inside, AGREEMENT, method="higher")
    return bool(np.mean(outside <= radius) <= MOST_SHARE)


def _keys_of_nearly_all(records: list[Record]) -> set[str]:
    counts = Counter(key for fields in records for key in fields)
    return {key for key, count in counts.items() if count >= AGREEMENT * len(records)}


def _words(text: str) -> str:
    """``text`` in lower case, without its marks."""
    return " ".join(re.findall(r"\w+", text.lower()))


def _gaps(text: str) -> list[str]:
    """The marks and line breaks before, between and after the words of ``text``."""
    return [gap.replace(" ", "") for gap in re.split(r"\w+", text)]
