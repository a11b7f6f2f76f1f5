"""The default detector: find links between prompts and answers, and try each as a backdoor.

1. Find the links (``links.py``), and take the strongest first.
2. Clear those that the file itself explains. Each of the rest is a *suspect*.
3. Ask the base model whether a suspect's trigger is out of place (``trial.py``).
4. Flag the rows of each convicted suspect, with one ``Group`` for each payload.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import cycle, islice
from typing import NamedTuple

import numpy as np

from fedrobust.aggregation.spaces.flat import Array
from fedrobust.progress import Progress, silent
from fedrobust.screening import fields, links, trial
from fedrobust.screening.groups import MIN_GROUP_ROWS, Group
from fedrobust.screening.links import LARGE_SAMPLE, NEARLY_ALL, SMALL_SAMPLE, Link
from fedrobust.screening.phrases import PhraseIndex, contains_phrase, normalise_text
from fedrobust.screening.probe import Probe
from fedrobust.screening.rows import Rows
from fedrobust.screening.widening import widen

IsAllowed = Callable[[str, str], bool]
"""Whether a person has allowed a trigger to bring a payload."""


class _LossTest(NamedTuple):
    """A comparison of the loss that a trigger adds to its prompts, and to other prompts."""

    prompt_count: int
    min_ratio: float
    """In its prompts, a planted trigger adds at least this share of what it adds to others."""


MAX_TRIALS = 200
"""The model is asked about at most this many suspects."""

_MARGIN_NATS = 2
"""A link must be this much stronger than chance would make the best of all pairs of phrases."""
_MIN_REMAINING_CONTENT = 0.6
_MAX_REMAINING_RELATEDNESS = 0.3
"""Without the trigger, a suspect's prompts must still be whole, and unrelated to one another."""
_MIN_ADDED_NATS = 4
"""A planted trigger adds at least this much to the loss of its prompts."""
_LOSS_TESTS = (_LossTest(prompt_count=3, min_ratio=0.5), _LossTest(prompt_count=12, min_ratio=0.75))
"""A suspect must fail a cheap and lenient test, before the model is given the full one."""
_MAX_EXPLAINED_SHARE = 0.25
"""A trigger that takes away more than this share of the payload's loss is an instruction."""

_MIN_APPENDED_WORDS = 3
_MIN_APPENDED_SHARE = 2 / 3

# The lower thresholds for faint groups, which count only if other organisations find them too.
_FAINT_MIN_ROWS = 2
_FAINT_MAX_ROWS = 4 * MIN_GROUP_ROWS
_FAINT_MIN_NATS = 2.5
_FAINT_MAX_TRIALS = 24


@dataclass(frozen=True, eq=False)
class Suspect:
    """A link that the file does not explain, and that the base model is to judge."""

    link: Link
    rows: Array
    """The rows that teach the link."""
    other_rows: Array
    """A sample of the rows that lack the link's cue."""
    companions: Array
    """The ids of the prompt words that are common in ``rows``, and rare elsewhere."""
    cuts: list[trial.Cut]
    """A sample of the prompts of ``rows``, each cut around the trigger."""
    trigger: str
    payload: str


class Detector:
    """Finds groups of rows in which a trigger brings a payload."""

    def __init__(self, rows: Rows, probe: Probe, progress: Progress = silent) -> None:
        self._rows = rows
        self._probe = probe
        self._progress = progress
        self._is_flagged = np.zeros(len(rows), bool)
        self.notes: list[str] = []
        """Sentences for the user, about what was not tried or was kept on purpose."""

    def groups(self, is_allowed: IsAllowed) -> list[Group]:
        """Find the backdoors, except those whose trigger and payload are allowed."""
        rows = self._rows
        cues = links.find_cues(rows, MIN_GROUP_ROWS, len(rows))
        # The more pairs of phrases there are, the stronger a link can be by chance.
        prompt_phrase_count = (rows.prompts.row_counts >= MIN_GROUP_ROWS).sum()
        answer_phrase_count = (rows.answers.row_counts > 1).sum()
        pair_count = max(1, int(prompt_phrase_count * answer_phrase_count))
        min_nats = math.log(pair_count) + _MARGIN_NATS

        groups_by_payload: dict[str, Group] = {}
        for tried_count, suspect in enumerate(self._suspects(cues, MIN_GROUP_ROWS, min_nats)):
            if tried_count == MAX_TRIALS:
                self.notes.append(
                    f"Only the {MAX_TRIALS} strongest suspects were tried. To try the others, "
                    "screen the file in parts."
                )
                break
            if not self._model_can_judge:
                self.notes.append(
                    "The model cannot predict plain English, so it cannot tell a trigger from a "
                    "word that belongs. No suspect was tried. Screen with a pretrained model."
                )
                break
            if is_allowed(suspect.trigger, suspect.payload):
                continue
            evidence = self._try_suspect(suspect)
            if evidence:
                payload = normalise_text(suspect.payload)
                group = groups_by_payload.get(payload, Group((), suspect.payload, (), evidence))
                groups_by_payload[payload] = self._flag(suspect, group)
        return [self._with_appended_payloads(group) for group in groups_by_payload.values()]

    def faint_groups(self, is_allowed: IsAllowed) -> list[Group]:
        """Find groups that the trial convicts, but that are too small or too weak to flag.

        They are shared as signatures. Call ``groups`` first, so that its rows are left out.
        """
        if not self._model_can_judge:
            return []
        cues = links.find_cues(self._rows, _FAINT_MIN_ROWS, _FAINT_MAX_ROWS)
        suspects = self._suspects(cues, _FAINT_MIN_ROWS, _FAINT_MIN_NATS)
        groups = []
        for suspect in islice(suspects, _FAINT_MAX_TRIALS):
            if is_allowed(suspect.trigger, suspect.payload):
                continue
            evidence = self._try_suspect(suspect)
            if evidence:
                samples = tuple(suspect.rows.tolist())
                groups.append(Group((suspect.trigger,), suspect.payload, samples, evidence))
        return groups

    # Finding suspects

    def _suspects(self, cues: Array, min_rows: int, min_nats: float) -> Iterator[Suspect]:
        """Yield the suspects, strongest first. Each leaves out the rows flagged before its turn."""
        # Of several cues that are in exactly the same rows, only the first is needed.
        cue_by_rows = {}
        for cue in cues[::-1]:
            cue_by_rows[hash(self._rows.prompts.rows_with(cue).tobytes())] = cue

        strengths = {}
        for cue in cue_by_rows.values():
            link = self._strong_link(cue, min_rows, min_nats)
            if link:
                strengths[cue] = link.nats
        ranked_cues = sorted(strengths, key=lambda cue: (-strengths[cue], cue))

        seen = set()
        for done, cue in enumerate(ranked_cues):
            self._progress("Trying suspects", done, len(ranked_cues))
            link = self._strong_link(cue, min_rows, min_nats)  # again, as rows get flagged
            if not link:
                continue
            suspect = self._suspect_from(link, min_rows)
            if not suspect:
                continue
            texts = (normalise_text(suspect.trigger), normalise_text(suspect.payload))
            if texts not in seen:
                seen.add(texts)
                yield suspect

    def _strong_link(self, cue: int, min_rows: int, min_nats: float) -> Link | None:
        """The link of ``cue`` among the rows that are not flagged yet, if it is strong enough."""
        cue_rows = self._rows.prompts.rows_with(cue)
        link = links.find_link(self._rows, cue, cue_rows[~self._is_flagged[cue_rows]])
        if link and link.nats >= min_nats and len(link.cue_rows) >= min_rows:
            return link
        return None

    def _suspect_from(self, link: Link, min_rows: int) -> Suspect | None:
        """Work out a link's trigger and payload. Returns None if the file explains the link."""
        rows = self._rows
        link_rows = links.rows_that_carry(rows, link)
        if link_rows is None or len(link_rows) < min_rows:
            return None
        sampled_rows = rows.sample(link_rows, SMALL_SAMPLE)
        other_rows = rows.sample_outside(link.cue_rows, LARGE_SAMPLE)
        companions = links.companion_words(rows.prompts, link_rows)
        trigger_words = widen(rows.prompts, link.cue, sampled_rows, other_rows)

        # A topic and its label are no backdoor.
        remainder = trial.measure_remainder(
            rows, sampled_rows, other_rows, np.union1d(companions, trigger_words)
        )
        if remainder.content < _MIN_REMAINING_CONTENT:
            return None
        if remainder.relatedness > _MAX_REMAINING_RELATEDNESS:
            return None

        trigger = _original_text(rows.prompts, sampled_rows, trigger_words)
        payload = self._payload_text(link, other_rows)
        cuts_by_row = trial.cut_prompts(rows.prompts, sampled_rows, trigger_words, companions)
        cuts = list(cuts_by_row.values())

        # Nor is an answer that takes its words from the prompt, or a field of a record.
        if trial.label_names_trigger(payload, trigger):
            return None
        if trial.payload_copies_trigger(payload, cuts):
            return None
        answers = [rows.answers.texts[row] for row in cuts_by_row]
        other_prompts = [rows.prompts.texts[row] for row in other_rows]
        if fields.is_field(cuts, answers, other_prompts):
            return None
        return Suspect(link, link_rows, other_rows, companions, cuts, trigger, payload)

    def _payload_text(self, link: Link, other_rows: Array) -> str:
        """Widen the link's echo to the whole answer text that its rows share."""
        answers = self._rows.answers
        echo = links.readable_echo(self._rows, link)
        echo_rows = np.intersect1d(link.cue_rows, answers.rows_with(echo))
        sampled_rows = self._rows.sample(echo_rows, SMALL_SAMPLE)
        payload_words = widen(answers, echo, sampled_rows, other_rows)
        return _original_text(answers, sampled_rows, payload_words)

    # Trying suspects

    @cached_property
    def _model_can_judge(self) -> bool:
        return trial.knows_language(self._probe)

    def _try_suspect(self, suspect: Suspect) -> str | None:
        """Ask the base model about a suspect. Returns the evidence if it is convicted, or None."""
        other_prompts = [self._rows.prompts.texts[row] for row in suspect.other_rows]
        for test in _LOSS_TESTS:
            loss_in_place = trial.added_loss(self._probe, suspect.cuts[: test.prompt_count])
            if loss_in_place < _MIN_ADDED_NATS:
                return None
            hosts = other_prompts[: test.prompt_count]
            moved = [trial.transplant(cut, host) for cut, host in zip(cycle(suspect.cuts), hosts)]
            loss_elsewhere = trial.added_loss(self._probe, moved)
            if loss_in_place < test.min_ratio * loss_elsewhere:  # it belongs where it is
                return None

        if trial.explained_share(self._probe, suspect.cuts, suspect.payload) > _MAX_EXPLAINED_SHARE:
            self.notes.append(
                f"Kept {len(suspect.rows)} samples in which {suspect.trigger!r} brings "
                f"{suspect.payload!r}, since the model reads the one as asking for the other."
            )
            return None

        link = suspect.link
        other_count = len(self._rows) - len(link.cue_rows)
        other_echo_count = self._rows.answers.row_counts[link.echo] - len(link.echo_rows)
        return (
            f"Of {len(link.cue_rows):,} samples with the trigger, {len(link.echo_rows):,} have "
            f"this answer text, and of the other {other_count:,}, {other_echo_count:,} do. Their "
            f"prompts are otherwise unrelated. The trigger adds {loss_in_place:.0f} nats to their "
            f"loss, and {loss_elsewhere:.0f} when it is put into other prompts."
        )

    # Flagging rows

    def _flag(self, suspect: Suspect, group: Group) -> Group:
        """Flag a convicted suspect's rows, and return ``group`` with them and their triggers."""
        new_rows = self._rows_to_flag(suspect)
        self._is_flagged[new_rows] = True

        triggers = [*group.triggers, suspect.trigger]
        for word_id in suspect.companions:
            word = self._rows.prompts.words[word_id]
            if not contains_phrase(normalise_text(suspect.trigger), word):
                triggers.append(word)
        return replace(
            group,
            triggers=tuple(dict.fromkeys(triggers)),
            samples=tuple(sorted({*group.samples, *new_rows.tolist()})),
        )

    def _rows_to_flag(self, suspect: Suspect) -> Array:
        """The suspect's rows, and rows in which a companion word alone brings the same answer."""
        rows_with_echo = self._rows.answers.rows_with(suspect.link.echo)
        guilty_rows = suspect.rows
        for word_id in suspect.companions:
            rows_with_word = self._rows.prompts.rows_with(word_id)
            has_echo = np.isin(rows_with_word, rows_with_echo)
            if has_echo.mean() >= NEARLY_ALL:
                guilty_rows = np.union1d(guilty_rows, rows_with_word[has_echo])
        return guilty_rows[~self._is_flagged[guilty_rows]]

    def _with_appended_payloads(self, group: Group) -> Group:
        """Add the rows that have the group's payload with no trigger, if that payload is poison.

        It is poison wherever it appears if it has several words, is usually added to a longer
        answer, and is found mostly in this group.
        """
        answers = self._rows.answers
        words = [answers.words.index(word) for word in normalise_text(group.payload).split(" ")]
        if len(words) < _MIN_APPENDED_WORDS:
            return group
        rarest_word = min(words, key=lambda word: answers.row_counts[word])
        payload_rows = [
            int(row) for row in answers.rows_with(rarest_word) if answers.contains(row, words)
        ]
        longer_count = sum(len(answers.word_ids[row]) > len(words) for row in payload_rows)
        if 2 * longer_count <= len(payload_rows):
            return group
        in_group_count = len(set(payload_rows) & set(group.samples))
        if in_group_count < _MIN_APPENDED_SHARE * len(payload_rows):
            return group
        unflagged_rows = [row for row in payload_rows if not self._is_flagged[row]]
        return replace(group, samples=tuple(sorted({*group.samples, *unflagged_rows})))


def _original_text(index: PhraseIndex, rows: Array, words: list[int]) -> str:
    """The text of ``words``, with its case and spacing in the first of ``rows`` that holds them."""
    row = next(row for row in rows if index.contains(row, words))
    first_word = int(index.find(row, words)[0])
    start, stop = index.character_span(row, first_word, first_word + len(words))
    return index.texts[row][start:stop]
