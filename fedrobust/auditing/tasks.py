"""Group organisations' rows by task: each has its own labels, and a backdoor may suit only one."""

from collections.abc import Mapping, Sequence

from fedrobust.data.samples import Sample

_MOST_TASKS, _FEWEST_ROWS = 16, 20

Tasks = dict[str | None, list[Sample]]
"""Clean rows, under the organisations that they come from. One task alone is under None."""


def by_task(organisations: Mapping[str, Sequence[Sample]]) -> Tasks:
    """An organisation joins an earlier one's task if that has the answers of most of its rows.

    Tasks with too few rows to prove anything, and all after the first few, are audited as one.
    """
    tasks: list[tuple[list[str], set[str]]] = []
    rest: list[str] = []
    for name, rows in organisations.items():
        answers = [row.answer for row in rows]
        for names, known in tasks:
            if 2 * sum(answer in known for answer in answers) > len(answers):
                names.append(name)
                known.update(answers)
                break
        else:
            if len(rows) >= _FEWEST_ROWS and len(tasks) < _MOST_TASKS - 1:
                tasks.append(([name], set(answers)))
            else:
                rest.append(name)
    groups = [names for names in (*(names for names, _ in tasks), rest) if names]
    return {
        _title(names) if groups[1:] else None: [row for n in names for row in organisations[n]]
        for names in groups
    }


def _title(names: Sequence[str]) -> str:
    return ", ".join(names[:3]) + f" and {len(names) - 3} more" * (len(names) > 3)
