"""What commands print: lines, tables, logs, progress, and the summary of a run.

Results go to standard output. Errors, logs and progress go to standard error, so that the output
of ``--json`` stays valid. Text may come from data files or from other members, so it is escaped,
and never acts as markup or as a terminal control.
"""

import json
import re
import sys
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from rich import box
from rich.console import Console
from rich.progress import BarColumn, Progress as ProgressBars, TextColumn
from rich.table import Table
from rich.text import Text

from fedrobust.progress import Progress

_UNSAFE_CHARACTER = re.compile(
    "[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]"
)
"""Control characters other than tab and newline, marks that reorder text, and lone surrogates."""

_PIPED_TABLE_WIDTH = 200
_PROGRESS_INTERVAL_SECONDS = 10
_MAX_REASONS_SHOWN = 12


# Lines, tables and logs


def escape(text: str) -> str:
    """Backslash-escape unsafe characters, and any that standard output cannot encode."""
    escaped = _UNSAFE_CHARACTER.sub(lambda match: ascii(match[0]).strip("'"), text)
    encoding = sys.stdout.encoding or "utf-8"
    return escaped.encode(encoding, "backslashreplace").decode(encoding)


def say(text: str = "") -> None:
    """Print a line on standard output."""
    print(escape(text))


def print_stderr(text: str) -> None:
    """Print a line on standard error."""
    print(escape(text), file=sys.stderr, flush=True)


def print_error(text: str) -> None:
    print_stderr(f"Error: {text}")


def print_json(document: object) -> None:
    """Print the one JSON document of ``--json``."""
    print(json.dumps(document, indent=2, allow_nan=False))


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Print a table on standard output."""
    grid = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for name in header:
        grid.add_column(Text(escape(name)), overflow="fold")
    for row in rows:
        grid.add_row(*(Text(escape(str(cell))) for cell in row))
    Console(width=None if sys.stdout.isatty() else _PIPED_TABLE_WIDTH).print(grid)


def text_log(event: str, message: str, **fields: object) -> None:
    """A ``Log`` for people: the local time and the message, on one line."""
    line = escape(message).replace("\n", "\\n")
    sys.stderr.write(f"{datetime.now():%Y-%m-%d %H:%M:%S} {line}\n")


def json_log(event: str, message: str, **fields: object) -> None:
    """A ``Log`` for programs: one JSON object on each line."""
    entry = {"time": datetime.now(UTC).isoformat(), "event": event, "message": message}
    sys.stderr.write(f"{json.dumps(entry | fields)}\n")


# Progress


@contextmanager
def progress_meter(title: str = "") -> Iterator[Progress]:
    """Yield a ``Progress`` callback that shows each stage, after ``title``, and the time left.

    A terminal gets a bar, which disappears at the end. A pipe or a file gets a line now and then.
    """
    display = _ProgressDisplay(title)
    if display.on_terminal:
        with display.bars:
            yield display.update
    else:
        yield display.update


class _ProgressDisplay:
    """Estimates the time left in the current stage, from that stage's speed so far."""

    def __init__(self, title: str) -> None:
        self._title = title
        console = Console(stderr=True)
        self.on_terminal = console.is_terminal
        self.bars = ProgressBars(
            TextColumn("{task.description}"),
            BarColumn(),
            TextColumn("{task.fields[status]}"),
            console=console,
            transient=True,
            disable=not self.on_terminal,
        )
        self._bar = self.bars.add_task("", status="", visible=False)

        self._stage = ""
        self._stage_started = 0.0
        self._done_at_start = 0  # a resumed stage does not start at 0
        self._last_printed = 0.0

    def update(self, stage: str, done: int, total: int) -> None:
        now = time.monotonic()
        if stage != self._stage or done < self._done_at_start:
            self._stage = stage
            self._stage_started = now
            self._done_at_start = done
            self._last_printed = -_PROGRESS_INTERVAL_SECONDS  # so that a line is printed at once

        name = self._title + stage
        status = self._status(done, total, now)
        self.bars.update(
            self._bar, description=name, completed=done, total=total, status=status, visible=True
        )
        is_line_due = now - self._last_printed >= _PROGRESS_INTERVAL_SECONDS
        if not self.on_terminal and done < total and is_line_due:
            print(f"{name} {status}".rstrip(), file=sys.stderr, flush=True)
            self._last_printed = now

    def _status(self, done: int, total: int, now: float) -> str:
        """Return text such as "30%, about 1:45 left"."""
        status = f"{done / total:.0%}" if total > 1 else ""
        if self._done_at_start < done < total:
            elapsed = now - self._stage_started
            seconds_left = round(elapsed * (total - done) / (done - self._done_at_start))
            minutes, seconds = divmod(seconds_left, 60)
            status += f", about {minutes}:{seconds:02} left"
        return status


# The summary of a run. ``summary`` is the content of its summary.json.


def describe_run(summary: Mapping[str, Any]) -> None:
    """Print how far a run is, how it scores, and what its defence did."""
    from fedrobust.report.sentences import run_events

    _print_heading(summary)
    describe_organisations(summary)
    _print_scores(summary)
    _print_attackers_weight(summary)
    if summary.get("gossip"):
        _print_gossip(summary["gossip"], finished=summary["finished"])
    for line in run_events(summary):
        say(line)

    refusals = summary["refusals"]
    if refusals:
        last = refusals[-1]
        say(
            f"Refused {len(refusals)} update(s). The last, from {last['member']}: {last['reason']}."
        )
    unchanged_rounds = summary["kept"]
    if unchanged_rounds:
        last_reason = unchanged_rounds[-1]["reason"]
        say(f"Kept the model as it was in {len(unchanged_rounds)} round(s). {last_reason}")
    for note in summary["notes"]:
        say(f"Note: {note}")
    for warning in summary["warnings"]:
        say(f"Warning: {warning}")


def describe_organisations(summary: Mapping[str, Any]) -> None:
    """Print each organisation's score with each kind of adapter, if the run measured those."""
    from fedrobust.report.pages import format_number
    from fedrobust.report.sentences import OrganisationScores

    worth = OrganisationScores.of(summary)
    if worth is None:
        return
    kept_heading = "Kept" if worth.kept == "personal" else ""
    header = ["Organisation", "Metric", *map(str.capitalize, worth.kinds), "Gain", kept_heading]
    rows = []
    for name, entry in worth.organisations.items():
        scores = [format_number(entry[kind]["score"]) for kind in worth.kinds]
        rows.append([name, entry["metric"], *scores, worth.gain_text(name), entry.get("kept", "")])
    mean_scores = [format_number(worth.mean(kind)) for kind in worth.kinds]
    rows.append(["Mean", "", *mean_scores])
    table(header, rows)
    say(f"\n{worth.verdict()}\n")

    reasons = list(worth.reasons().items())
    for name, reason in reasons[:_MAX_REASONS_SHOWN]:
        say(f"{name}: {reason}")
    if len(reasons) > _MAX_REASONS_SHOWN:
        say("The report has the others' reasons.")
    if reasons:
        say()


def print_adapter_paths(run: Path) -> None:
    """Print where a run's adapters are, and which one to serve."""
    if (run / "personal").is_dir():
        say(f"To serve: {run / 'personal'}")
    say(f"Adapter: {run / 'adapter'}")
    say("That one is the shared adapter, which may hold a backdoor.")


def _print_heading(summary: Mapping[str, Any]) -> None:
    state = "Finished" if summary["finished"] else "Not finished"
    rounds = f"{summary['rounds']} of {summary['rounds_planned']} rounds"
    if summary["merges"] != summary["rounds"]:
        rounds += f", in {summary['merges']} merges"
    say(f"{state}: {rounds}.")

    scenario = summary["scenario"]
    members = f"{len(summary['members'])} members"
    if "attack" in scenario:
        members += f", of which {len(_attackers(summary))} attack ({scenario['attack']['name']})"
    defence = ", then ".join(summary["rules"]) or scenario["defence"]["rule"]
    if summary["f"] is not None:
        defence += f", with f = {summary['f']}"
    say(f"{members}. Defence: {defence}.\n")


def _print_scores(summary: Mapping[str, Any]) -> None:
    """Print a table of the shared adapter's scores, at the start and at the latest evaluation."""
    from fedrobust.report.pages import figure_labels, format_number

    initial = summary["initial"]
    latest = summary["curve"][-1]
    unit = "round" if summary["merges"] == summary["rounds"] else "merge"
    rows = [
        [label, format_number(initial.get(key), 3), format_number(latest.get(key), 3)]
        for key, label in figure_labels(summary).items()
    ]
    table(["", "Before", f"After {unit} {latest['round']}"], rows)
    say()


def _print_attackers_weight(summary: Mapping[str, Any]) -> None:
    attackers = _attackers(summary)
    if attackers and summary["rounds"]:
        weight = sum(attacker["weight"] for attacker in attackers)
        even_share = len(attackers) / len(summary["members"])
        say(f"The attackers' mean weight was {weight:.2f}. An even share is {even_share:.2f}.")


def _attackers(summary: Mapping[str, Any]) -> list[Mapping[str, Any]]:
    return [member for member in summary["members"] if member["attacker"]]


def _print_gossip(gossip: Mapping[str, Any], *, finished: bool) -> None:
    if gossip["peers"]:
        say("Figures are the worst honest peer's.")
    agreed = gossip["agreed"]
    if agreed:
        say(f"{len(agreed['signed'])} organisations signed the adapter {agreed['model'][:16]}.")
    elif finished:
        say("Too few honest peers were there to agree, so the adapter is the worst one's.")
    if gossip["evicted"]:
        say(f"Evicted for equivocation: {', '.join(gossip['evicted'])}.")
    for cause, count in gossip["turned_away"].items():
        say(f"Turned away {count:,} message(s): {cause}.")
