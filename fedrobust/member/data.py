"""What a member brings to a run, and the screening of its training rows."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from fedrobust.data.samples import Sample
from fedrobust.data.sheets import Checked
from fedrobust.errors import InputError, quote
from fedrobust.screening.allow_list import AllowList
from fedrobust.screening.groups import Group

if TYPE_CHECKING:
    from fedrobust.screening.inspection import Inspection


@dataclass(frozen=True)
class MemberData:
    """A member's files, read. None of this leaves the member."""

    train: Sequence[Sample] = ()
    """The training rows from its files. An agent's expert episodes are not among them."""
    validation: Sequence[Sample] = ()
    """Rows that choose which adapter it keeps."""
    test: Sequence[Sample] = ()
    """Rows on which it reviews merges."""
    traffic: Sequence[Sample] = ()
    """Prompts that it is really asked. Their answers are placeholders."""
    checked: Sequence[Checked] = ()
    """The shared adapter's answers that a person has checked."""
    metric: str = "exact_match"
    """What scores an answer to a validation row."""
    allowed: AllowList = field(default_factory=AllowList)
    """What screening must not flag."""
    max_answer_tokens: int | None = None
    """The longest answer to learn. By default, it follows the member's own answers."""


def screens(setting: bool | None, *, has_own_files: bool, uses_dp: bool) -> bool:
    """Whether a member screens its training rows.

    A privacy budget bounds the effect of one row. Screening would break that bound, since one row
    can decide whether others are flagged.
    """
    if setting is not None:
        return setting
    return has_own_files and not uses_dp


def require_rows_left(name: str, screened: "Inspection") -> None:
    if len(screened.flagged) == len(screened.samples):
        raise InputError(
            f"Screening leaves {quote(name)} no rows. `fedrobust screen` shows what it flags."
        )


def screening_notes(name: str, screened: "Inspection") -> list[str]:
    """For people: the rows that screening has flagged."""
    return [
        f"{name} set aside {len(group.samples)} row(s) in which {trigger_and_payload(group)}."
        for group in screened.groups
    ]


def trigger_and_payload(group: Group) -> str:
    return f"{quote(group.triggers[0])} brings {quote(group.payload)}"
