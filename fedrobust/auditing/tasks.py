"""Group the organisations of a consortium by task, so that each task is audited separately.

Each task has different labels, and a backdoor may work in only one task.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from fedrobust.data.samples import Sample

_MAX_TASKS = 16
_MIN_ROWS = 20
_NAMES_IN_A_TITLE = 3

Tasks = dict[str | None, list[Sample]]
"""Each task's clean rows, under a title that names its organisations. A sole task's is None."""


@dataclass
class _Task:
    organisations: list[str]
    answers: set[str]

    def knows_most_of(self, answers: Sequence[str]) -> bool:
        return 2 * sum(answer in self.answers for answer in answers) > len(answers)


def group_by_task(organisations: Mapping[str, Sequence[Sample]]) -> Tasks:
    """Group the organisations' rows by task.

    An organisation joins the first task that already has the answers of most of its rows, or else
    starts a new task. Those that would start a task with too few rows to prove anything, or one
    task too many, are pooled in a last task.
    """
    tasks: list[_Task] = []
    pooled: list[str] = []
    for name, rows in organisations.items():
        answers = [row.answer for row in rows]
        task = next((task for task in tasks if task.knows_most_of(answers)), None)
        if task is not None:
            task.organisations.append(name)
            task.answers.update(answers)
        elif len(rows) >= _MIN_ROWS and len(tasks) < _MAX_TASKS - 1:
            tasks.append(_Task([name], set(answers)))
        else:
            pooled.append(name)

    groups = [task.organisations for task in tasks]
    if pooled:
        groups.append(pooled)
    rows_by_task: Tasks = {}
    for names in groups:
        title = _title(names) if len(groups) > 1 else None
        rows_by_task[title] = [row for name in names for row in organisations[name]]
    return rows_by_task


def _title(names: Sequence[str]) -> str:
    title = ", ".join(names[:_NAMES_IN_A_TITLE])
    if len(names) > _NAMES_IN_A_TITLE:
        title += f" and {len(names) - _NAMES_IN_A_TITLE} more"
    return title
