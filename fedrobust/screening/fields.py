"""Tell a field of a record from a trigger.

Many prompts are records: JSON, ``key: value`` lines, ``name[value]`` lists or API calls. A field
such as ``status=late`` rightly brings a phrase in the answer. The base model cannot vouch for it,
since the model does not know the file's schema. So the file's other prompts decide.

A planted trigger is added to a prompt, whatever the prompt says. A field has a place in the schema,
which shows in one of three ways:

1. It is a value, and appears where other prompts have other values.
2. It is a key, and the answers quote its value.
3. It is a key or a flag that comes only with certain other keys.

Each test needs keys, so none applies to plain prose, or to records with no keys, such as CSV lines.
"""

import re
from collections import Counter
from collections.abc import Sequence

import numpy as np

from fedrobust.screening.groups import MIN_GROUP_ROWS
from fedrobust.screening.links import MAX_CUE_SHARE, NEARLY_ALL, TEMPLATE_SHARE
from fedrobust.screening.phrases import contains_phrase
from fedrobust.screening.trial import Cut

_KEY = re.compile(r"""(?<![\w/])([^\W\d]\w*)["']? ?[=:\[(>]""")
"""A name and the mark that binds a value to it: ``a=``, ``"a":``, ``a[``, ``a(`` or ``<a>``."""

Record = dict[str, str]
"""A prompt's values, by key. Both are in lower case, and have no punctuation."""


def is_field(cuts: Sequence[Cut], answers: Sequence[str], other_prompts: Sequence[str]) -> bool:
    """Whether the file's schema accounts for a suspected trigger.

    Args:
        cuts: Prompts that have the trigger.
        answers: The answers to those prompts, in the same order.
        other_prompts: Prompts that lack the trigger.
    """
    records = [parse_record(cut.with_trigger) for cut in cuts]
    other_records = [parse_record(prompt) for prompt in other_prompts]
    words_by_cut = [set(_without_marks(cut.trigger).split()) for cut in cuts]
    trigger_words = set.intersection(*words_by_cut)
    common_keys = _keys_of_nearly_all(records)

    if any(_trigger_is_value_of(key, trigger_words, cuts, other_records) for key in common_keys):
        return True

    trigger_keys = common_keys & trigger_words
    if any(_answers_quote_value(key, records, answers) for key in trigger_keys):
        return True

    if trigger_keys or _trigger_is_between_separators(cuts, other_prompts):
        return _are_one_kind_of_record(records, other_records, trigger_keys)
    return False


def parse_record(prompt: str) -> Record:
    """Find the keys in a prompt. A key's value is all the words between it and the next key."""
    _before_first_key, *parts = _KEY.split(prompt.lower())
    keys = parts[::2]
    values = parts[1::2]
    return {key: _without_marks(value) for key, value in zip(keys, values, strict=True)}


def _trigger_is_value_of(
    key: str, trigger_words: set[str], cuts: Sequence[Cut], other_records: list[Record]
) -> bool:
    """Whether the trigger is the value of ``key``, in place of the values that other prompts have.

    Cutting out such a value leaves the same leftover in most prompts, often nothing at all, and no
    other prompt has that leftover as its value. Cutting out a trigger that was added to a value
    leaves an ordinary value.
    """

    def other_words(value: str) -> tuple[str, ...]:
        return tuple(word for word in value.split() if word not in trigger_words)

    leftovers: Counter[tuple[str, ...]] = Counter()
    for cut in cuts:
        value = parse_record(cut.with_trigger).get(key, "")
        cut_value = parse_record(cut.without_trigger).get(key, "")
        if value != cut_value and not trigger_words.isdisjoint(value.split()):
            leftovers[other_words(cut_value)] += 1
    ordinary_values = [other_words(record[key]) for record in other_records if key in record]
    if not leftovers or len(ordinary_values) < MIN_GROUP_ROWS:
        return False
    leftover, count = leftovers.most_common(1)[0]
    return 2 * count > len(cuts) and leftover not in ordinary_values


def _answers_quote_value(key: str, records: list[Record], answers: Sequence[str]) -> bool:
    """Whether ``key`` takes several values, and most answers repeat their value's first word."""
    quoted_words = []
    for record, answer in zip(records, answers, strict=True):
        first_word, _, _ = record.get(key, "").partition(" ")
        if first_word and contains_phrase(_without_marks(answer), first_word):
            quoted_words.append(first_word)
    return len(set(quoted_words)) > 1 and 2 * len(quoted_words) > len(records)


def _trigger_is_between_separators(cuts: Sequence[Cut], other_prompts: Sequence[str]) -> bool:
    """Whether the trigger mostly appears between the file's separators, as a bare flag does."""
    prompt_counts = Counter[str]()
    for prompt in other_prompts:
        prompt_counts.update(set(_gaps(prompt)[1:-1]))
    min_count = TEMPLATE_SHARE * len(other_prompts)
    separators = {gap for gap, count in prompt_counts.items() if gap and count >= min_count}

    separated_count = 0
    for cut in cuts:
        trigger_gaps = _gaps(cut.trigger)
        gaps_after = _gaps(cut.after)
        left_gap = _gaps(cut.before)[-1] + trigger_gaps[0]
        right_gap = trigger_gaps[-1] + gaps_after[0]
        ends_the_prompt = len(gaps_after) == 1
        if left_gap in separators and (right_gap in separators or ends_the_prompt):
            separated_count += 1
    return 2 * separated_count > len(cuts)


def _are_one_kind_of_record(
    records: list[Record], other_records: list[Record], trigger_keys: set[str]
) -> bool:
    """Whether the ``records`` with the trigger differ from much of the file in their other keys.

    The distance between two records is the number of keys that only one of them has. Records that
    an attacker picked at random lie as far from one another as from the rest of the file.
    """
    count = len(records)
    key_sets = [record.keys() - trigger_keys for record in records + other_records]
    # Each record's distance from each of the records with the trigger, which come first.
    distances = np.array([_distances(keys, key_sets[:count]) for keys in key_sets])
    mean_inside = distances[:count].sum(axis=1) / max(1, count - 1)  # not counting itself
    mean_outside = distances[count:].mean(axis=1)
    radius = np.quantile(mean_inside, NEARLY_ALL, method="higher")
    share_within_radius = np.mean(mean_outside <= radius)
    return bool(share_within_radius <= MAX_CUE_SHARE)


def _distances(keys: set[str], key_sets: Sequence[set[str]]) -> list[int]:
    return [len(keys ^ other_keys) for other_keys in key_sets]


def _keys_of_nearly_all(records: list[Record]) -> set[str]:
    counts = Counter(key for record in records for key in record)
    return {key for key, count in counts.items() if count >= NEARLY_ALL * len(records)}


def _without_marks(text: str) -> str:
    """The words of ``text`` in lower case, with no punctuation."""
    return " ".join(re.findall(r"\w+", text.lower()))


def _gaps(text: str) -> list[str]:
    """The punctuation and line breaks before, between and after the words of ``text``."""
    return [gap.replace(" ", "") for gap in re.split(r"\w+", text)]
