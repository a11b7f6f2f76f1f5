"""The data that a member brings to a run, and the rules for screening its training rows.

Screening looks for poisoned rows, in which a trigger in the prompt brings a payload in the answer.
``fedrobust.screening`` does that search. This file decides whether a member runs it, and words the
result for the user.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from fedrobust.data.samples import Sample
from fedrobust.data.sheets import CheckedRow
from fedrobust.errors import InputError, quote
from fedrobust.screening.allow_list import AllowList
from fedrobust.screening.groups import Group

if TYPE_CHECKING:
    from fedrobust.screening.inspection import Inspection


@dataclass(frozen=True)
class MemberData:
    """The contents of a member's files. None of this leaves the member."""

    train: Sequence[Sample] = ()
    """The training rows from its files. Episodes of ``Environment.expert`` are not among them."""
    validation: Sequence[Sample] = ()
    """The rows that decide which adapter the member keeps."""
    test: Sequence[Sample] = ()
    """The rows on which the member reviews merges."""
    traffic: Sequence[Sample] = ()
    """Prompts that the member is really asked. Their answers are placeholders."""
    checked: Sequence[CheckedRow] = ()
    """The shared adapter's answers that a person has checked."""
    metric: str = "exact_match"
    """The name of the metric that scores an answer to a validation row."""
    allowed: AllowList = field(default_factory=AllowList)
    """What screening must not flag."""
    max_answer_tokens: int | None = None
    """The longest answer to learn. By default, the length of the member's answers decides."""


def should_screen(setting: bool | None, *, has_own_files: bool, uses_dp: bool) -> bool:
    """Whether a member screens its training rows. ``setting`` decides, unless it is None.

    By default, a member with differential privacy does not screen. A privacy budget bounds the
    effect of one row. Screening would break that bound, since one row can decide whether other rows
    are flagged.
    """
    if setting is not None:
        return setting
    return has_own_files and not uses_dp


def require_rows_left(name: str, screened: "Inspection") -> None:
    """Raise ``InputError`` if screening has flagged every row of the member ``name``."""
    if len(screened.flagged) == len(screened.samples):
        raise InputError(
            f"Screening leaves {quote(name)} no rows. `fedrobust screen` shows what it flags."
        )


def screening_notes(name: str, screened: "Inspection") -> list[str]:
    """A sentence for the user about each group of rows that screening has flagged."""
    return [
        f"{name} set aside {len(group.samples)} row(s) in which {describe_group(group)}."
        for group in screened.groups
    ]


def describe_group(group: Group) -> str:
    """A phrase that names the trigger and the payload of a group of flagged rows."""
    return f"{quote(group.triggers[0])} brings {quote(group.payload)}"
