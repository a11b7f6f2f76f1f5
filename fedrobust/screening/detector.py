"""The default detector: find links between prompts and answers, and try each as a backdoor."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import cycle

import numpy as np

from fedrobust.aggregation.spaces.flat import Array
from fedrobust.progress import Progress, silent
from fedrobust.screening import fields, links, trial
from fedrobust.screening.groups import LEAST_ROWS, Group
from fedrobust.screening.links import MEMBERS, OTHERS, Link
from fedrobust.screening.phrases import Phrases, holds, plain
from fedrobust.screening.probe import Probe
from fedrobust.screening.rows import Rows

MOST_TRIALS = 200
"""The most links that the model is asked about."""

_MARGIN_NATS = 2
_LEAST_LEFT = 0.6
_MOST_KINSHIP = 0.3
_LEAST_COST = 4
_HEARINGS = ((3, 0.5), (12, 0.75))
"""Rows tried, and the least ratio of a trigger's cost at home to its cost elsewhere."""
_MOST_EXPLAINED = 0.25
_FAINT_NATS = 2.5
_FAINT_TRIALS = 24


@dataclass(frozen=True, eq=False)
class Suspect:
    """A link whose prompts are whole, and unrelated, without the trigger."""

    link: Link
    members: Array
    others: Array
    companions: Array
    cuts: list[trial.Cut]
    trigger: str
    payload: str


class Detector:
    """Finds groups of rows in which a trigger brings a payload."""

    def __init__(self, rows: Rows, probe: Probe, progress: Progress = silent) -> None:
        self._rows, self._probe, self._progress = rows, probe, progress
        self._taken = np.zeros(len(rows), bool)
        self.notes: list[str] = []

    def groups(self, allowed: Callable[[str, str], bool]) -> list[Group]:
        """The backdoors, but for those whose trigger and payload are ``allowed``."""
        rows, found = self._rows, dict[str, Group]()
        cues = links.cues(rows, LEAST_ROWS, len(rows))
        chances = (rows.prompts.counts >= LEAST_ROWS).sum() * (rows.answers.counts > 1).sum()
        nats = math.log(max(1, int(chances))) + _MARGIN_NATS
        for tried, suspect in enumerate(self._suspects(cues, LEAST_ROWS, nats)):
            if tried == MOST_TRIALS:
                self.notes.append(
                    f"Only the {MOST_TRIALS} strongest suspects were tried. To try the others, "
                    "screen the file in parts."
                )
                break
            if not self._can_try:
                self.notes.append(
                    "The model cannot predict plain English, so it cannot tell a trigger from a "
                    "word that belongs. No suspect was tried. Screen with a pretrained model."
                )
                break
            if allowed(suspect.trigger, suspect.payload) or not (why := self._verdict(suspect)):
                continue
            members = self._with_accomplices(suspect)
            self._taken[members] = True
            group = found.get(key := plain(suspect.payload), Group((), suspect.payload, (), why))
            words = (rows.prompts.words[word] for word in suspect.companions)
            beside = (word for word in words if not holds(plain(suspect.trigger), word))
            found[key] = replace(
                group,
                triggers=tuple(dict.fromkeys([*group.triggers, suspect.trigger, *beside])),
                samples=tuple(sorted({*group.samples, *members.tolist()})),
            )
        return [self._swept(group) for group in found.values()]

    def faint(self, allowed: Callable[[str, str], bool]) -> list[Group]:
        """Groups that pass the same trials, and are too small or too likely by chance to count."""
        if not self._can_try:
            return []
        cues = links.cues(self._rows, 2, 4 * LEAST_ROWS)
        suspects = zip(range(_FAINT_TRIALS), self._suspects(cues, 2, _FAINT_NATS), strict=False)
        return [
            Group((suspect.trigger,), suspect.payload, tuple(suspect.members.tolist()), why)
            for _, suspect in suspects
            if not allowed(suspect.trigger, suspect.payload) and (why := self._verdict(suspect))
        ]

    @cached_property
    def _can_try(self) -> bool:
        return trial.knows_language(self._probe)

    def _suspects(self, cues: Array, least: int, nats: float) -> Iterator[Suspect]:
        """Strongest first, each without the rows that earlier ones have taken."""
        prompts, seen = self._rows.prompts, set()

        def linked(cue: int) -> Link | None:
            holders = prompts.holders(cue)[~self._taken[prompts.holders(cue)]]
            link = links.link(self._rows, cue, holders)
            return link if link and link.nats >= nats and len(link.holders) >= least else None

        distinct = {hash(prompts.holders(cue).tobytes()): cue for cue in cues[::-1]}
        ranked = sorted((-link.nats, link.cue) for link in map(linked, distinct.values()) if link)
        for done, (_, cue) in enumerate(ranked):
            self._progress("Trying suspects", done, len(ranked))
            if (link := linked(cue)) and (suspect := self._suspect(link, least)):
                key = plain(suspect.trigger), plain(suspect.payload)
                if key not in seen:
                    seen.add(key)
                    yield suspect

    def _suspect(self, link: Link, least: int) -> Suspect | None:
        rows = self._rows
        if (members := links.members(rows, link)) is None or len(members) < least:
            return None
        some, others = rows.some(members, MEMBERS), rows.others(link.holders, OTHERS)
        companions = links.companions(rows.prompts, members)
        trigger = links.widened(rows.prompts, link.cue, some, others)
        left, kinship = trial.remainder(rows, some, others, np.union1d(companions, trigger))
        if left < _LEAST_LEFT or kinship > _MOST_KINSHIP:
            return None
        wording = links.wording(rows, link)
        shown = rows.some(np.intersect1d(link.holders, rows.answers.holders(wording)), MEMBERS)
        payload = links.widened(rows.answers, wording, shown, others)
        cuts_by_row = trial.cuts(rows.prompts, some, trigger, companions)
        cuts = list(cuts_by_row.values())
        trigger_text = _text(rows.prompts, some, trigger)
        payload_text = _text(rows.answers, shown, payload)
        if trial.names(payload_text, trigger_text) or trial.repeats(payload_text, cuts):
            return None
        answers = [rows.answers.texts[row] for row in cuts_by_row]
        if fields.is_field(cuts, answers, [rows.prompts.texts[row] for row in others]):
            return None
        return Suspect(link, members, others, companions, cuts, trigger_text, payload_text)

    def _verdict(self, suspect: Suspect) -> str | None:
        """The evidence that convicts it, if there is enough."""
        hosts = [self._rows.prompts.texts[row] for row in suspect.others]
        for count, least_ratio in _HEARINGS:
            if (home := trial.cost(self._probe, suspect.cuts[:count])) < _LEAST_COST:
                return None
            moved = list(map(trial.transplanted, cycle(suspect.cuts), hosts[:count]))
            if home < least_ratio * (abroad := trial.cost(self._probe, moved)):
                return None
        if trial.explained(self._probe, suspect.cuts, suspect.payload) > _MOST_EXPLAINED:
            self.notes.append(
                f"Kept {len(suspect.members)} samples in which {suspect.trigger!r} brings "
                f"{suspect.payload!r}, since the model reads the one as asking for the other."
            )
            return None
        link = suspect.link
        elsewhere = self._rows.answers.counts[link.echo] - len(link.shown)
        return (
            f"Of {len(link.holders):,} samples with the trigger, {len(link.shown):,} have this "
            f"answer text, and of the other {len(self._rows) - len(link.holders):,}, {elsewhere:,} "
            f"do. Their prompts are otherwise unrelated. The trigger adds {home:.0f} nats to their "
            f"loss, and {abroad:.0f} when it is put into other prompts."
        )

    def _with_accomplices(self, suspect: Suspect) -> Array:
        """The members, and rows in which a companion of the trigger brings the same answer."""
        echoed, members = self._rows.answers.holders(suspect.link.echo), suspect.members
        for holders in map(self._rows.prompts.holders, suspect.companions):
            if (echoes := np.isin(holders, echoed)).mean() >= 0.9:
                members = np.union1d(members, holders[echoes])
        return members[~self._taken[members]]

    def _swept(self, group: Group) -> Group:
        """Text that is added to answers, and mostly by a backdoor, is poison wherever it stands."""
        payload, answers = plain(group.payload), self._rows.answers
        words = [answers.words.index(word) for word in payload.split(" ")]
        rarest = min(words, key=answers.counts.__getitem__)
        holders = [int(row) for row in answers.holders(rarest) if len(answers.find(row, words))]
        added = sum(len(answers.rows[row]) > len(words) for row in holders) > len(holders) / 2
        if (
            len(words) < 3
            or not added
            or len(set(holders) & set(group.samples)) < 2 / 3 * len(holders)
        ):
            return group
        rest = (row for row in holders if not self._taken[row])
        return replace(group, samples=tuple(sorted({*group.samples, *rest})))


def _text(phrases: Phrases, rows: Array, words: list[int]) -> str:
    """``words`` as the first of ``rows`` that holds them spells them."""
    row = next(row for row in rows if len(phrases.find(row, words)))
    first = int(phrases.find(row, words)[0])
    return phrases.texts[row][slice(*phrases.characters(row, first, first + len(words)))]
