"""A node's training rows, its held-out rows, its traffic and its spot checks."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from fedrobust.agents.environments.named import environment
from fedrobust.data.reader import read_whole
from fedrobust.data.rows import Reading
from fedrobust.data.samples import Sample, shuffled
from fedrobust.data.sheets import Checked, read_sheet
from fedrobust.defences.screening.allow_list import AllowList
from fedrobust.defences.screening.signatures import Claims
from fedrobust.member.data import require_rows_left, screening_notes
from fedrobust.progress import Log
from fedrobust.runtimes.node.settings import OwnData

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
        self.train = self._read(data.train, "train") if data.train else []
        if data.test:
            self.test = self._read(data.test, "test")
        else:
            rows = shuffled(self.train, "held out")
            count = min(_MOST_HELD_OUT, len(rows) // 10)
            self.test, self.train = rows[:count], rows[count:]
        self.validation = self._read(data.validation, "validation") if data.validation else []
        self.unanswered = self._read(data.unanswered, "unanswered") if data.unanswered else []
        self.checked = self._read_sheet(data.checked) if data.checked else []
        if self.train and not self.unanswered:
            log("data", _NO_TRAFFIC)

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
        from fedrobust.defences.screening.inspection import inspected

        self._log("screening", f"Screening {len(rows):,} rows.")
        found, self.claims = inspected(rows, learner, self.allowed, shares=shares)
        found.heed(confirmed)
        for note in screening_notes(name, found):
            self._log("flagged", note)
        require_rows_left(name, found)
        flagged = set(found.flagged)
        return [row for index, row in enumerate(rows) if index not in flagged]

    def _read_sheet(self, path: str) -> list[Checked]:
        reading = Reading()
        checked = read_sheet(Path(path), reading)
        for note in reading.notes:
            self._log("data", note)
        return checked

    def _read(self, path: str, split: str) -> list[Sample]:
        rows, notes = read_whole(path, path, self._data, split)
        for note in notes:
            self._log("data", note)
        return rows
