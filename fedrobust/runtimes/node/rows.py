"""A node's training rows, its held-out rows, its traffic and its spot checks."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from fedrobust.agents.environments.named import environment
from fedrobust.data.holdouts import overlap_notes, split_test
from fedrobust.data.reader import read_whole
from fedrobust.data.samples import Sample, fingerprint
from fedrobust.data.sheets import read_sheet
from fedrobust.errors import InputError
from fedrobust.member.data import require_rows_left, screening_notes
from fedrobust.outputs import require_apart
from fedrobust.progress import Log
from fedrobust.runtimes.node.settings import NodeFile, OwnData
from fedrobust.runtimes.node.store import Content, read_state
from fedrobust.screening.allow_list import AllowList
from fedrobust.screening.signatures import Claims

if TYPE_CHECKING:
    from fedrobust.training.learner import Learner

_MOST_HELD_OUT = 100
_NO_TRAFFIC = (
    "No traffic was given. After the run, the shared adapter answers your traffic, and your own "
    "adapter learns from those answers: that is how it gets what the others taught. Without any, "
    "the base model writes prompts like yours, and you gain less. To give some, put real prompts "
    "in a file, with no answers, and add --set data.unanswered=FILE. You can do so after the run."
)


class OwnRows:
    """A node's data, read and checked before it connects."""

    def __init__(self, data: OwnData, log: Log, environments: Sequence[str] = ()) -> None:
        self._data, self._log, self.allowed = data, log, AllowList.read(data.allow)
        self.claims: Claims = {}
        """The signatures that its screen has found, if it shares them."""
        self.environments = list(map(environment, environments))
        for each in self.environments:  # so that a missing sandbox or a poor source is found now
            each.reset(held_out=True)
        self.reading = data.reading
        self.contents: dict[str, Content] = {}
        """By key, for the files that must stay the same through a run."""
        self.train = self._read(data.train, "train") if data.train else []
        if data.test:
            self.test = self._read(data.test, "test")
        else:
            self.train, self.test = split_test(self.train, data.reading, limit=_MOST_HELD_OUT)
        self.validation = self._read(data.validation, "validation") if data.validation else []
        for note in overlap_notes(self.train, test=self.test, validation=self.validation):
            log("data", note)
        self.unanswered = self._read(data.unanswered, "unanswered") if data.unanswered else []
        self.checked, notes = read_sheet(Path(data.checked)) if data.checked else ([], [])
        for note in notes:
            log("data", note)
        if self.train and not self.unanswered:
            log("data", _NO_TRAFFIC)

    @staticmethod
    def for_run(settings: NodeFile, folder: Path, log: Log) -> "OwnRows":
        """Read as the node in ``folder`` has read them so far. Rows that differ are refused."""
        state, data = read_state(folder), settings.data
        if state.updates:  # a node that has recorded no version began under 1 or 2
            data = data.model_copy(update={"reading": state.reading or min(data.reading, 2)})
        else:
            require_apart(folder, [data.train, data.test, data.validation, data.unanswered])
        rows = OwnRows(data, log, settings.agent.environments)
        for key, before in state.contents.items():
            path, now = getattr(data, key.removeprefix("data.")), rows.contents.get(key)
            if now != before:
                found = f"{path} holds {now.rows:,} rows that differ" if now else "is not set now"
                raise InputError(
                    f"{folder} has trained with {before.rows:,} rows in {key}, and {found}. "
                    "Nothing was changed. Name the earlier file to resume. To train on other "
                    "rows, join another run, in another folder."
                )
        return rows

    def screened(
        self,
        name: str,
        rows: Sequence[Sample],
        learner: "Learner",
        confirmed: Sequence[tuple[str, str]],
        *,
        shares: bool,
    ) -> list[Sample]:
        """Those of ``rows`` that are not flagged, and hold no ``confirmed`` signature."""
        # scikit-learn is slow to import
        from fedrobust.screening.inspection import inspected

        self._log("screening", f"Screening {len(rows):,} rows.")
        found, self.claims = inspected(rows, learner, self.allowed, shares=shares)
        found.heed(confirmed)
        for note in screening_notes(name, found):
            self._log("flagged", note)
        require_rows_left(name, found)
        flagged = set(found.flagged)
        return [row for index, row in enumerate(rows) if index not in flagged]

    def _read(self, path: str, split: str) -> list[Sample]:
        rows, notes = read_whole(path, path, self._data, split)
        for note in notes:
            self._log("data", note)
        if split != "unanswered":  # traffic may be given or changed at any time
            self.contents[f"data.{split}"] = Content(rows=len(rows), fingerprint=fingerprint(rows))
        return rows
