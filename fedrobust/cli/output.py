"""Printing and progress. Text from users never acts as markup or as a terminal control."""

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
from rich.progress import BarColumn, Progress as Bars, TextColumn
from rich.table import Table
from rich.text import Text

from fedrobust.progress import Progress

_CONTROLS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")

_LOG_SECONDS = 10
_MOST_REASONS = 12


def inert(text: str) -> str:
    """``text`` with control characters spelled out, and with nothing that cannot be printed."""
    encoding = sys.stdout.encoding or "utf-8"
    spelled = _CONTROLS.sub(lambda found: ascii(found[0])[1:-1], text)
    return spelled.encode(encoding, "backslashreplace").decode(encoding)


def say(text: str = "") -> None:
    print(inert(text))


def tell(text: str) -> None:
    """Say something on standard error, which ``--json`` leaves free."""
    print(inert(text), file=sys.stderr, flush=True)


def complain(text: str) -> None:
    tell(f"Error: {text}")


def text_log(event: str, message: str, **fields: object) -> None:
    line = inert(message).replace("\n", "\\n")
    sys.stderr.write(f"{datetime.now():%Y-%m-%d %H:%M:%S} {line}\n")


def json_log(event: str, message: str, **fields: object) -> None:
    entry = {"time": datetime.now(UTC).isoformat(), "event": event, "message": message}
    sys.stderr.write(f"{json.dumps(entry | fields)}\n")


def emit(document: object) -> None:
    print(json.dumps(document, indent=2, allow_nan=False))


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    grid = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for name in header:
        grid.add_column(Text(inert(name)), overflow="fold")
    for row in rows:
        grid.add_row(*(Text(inert(str(cell))) for cell in row))
    Console(width=None if sys.stdout.isatty() else 200).print(grid)


def _describe_gossip(gossip: Mapping[str, Any], *, finished: bool) -> None:
    if gossip["peers"]:
        say("Figures are the worst honest peer's.")
    if agreed := gossip["agreed"]:
        say(f"{len(agreed['signed'])} organisations signed the adapter {agreed['model'][:16]}.")
    elif finished:
        say("Too few honest peers were there to agree, so the adapter is the worst one's.")
    if gossip["evicted"]:
        say(f"Evicted for equivocation: {', '.join(gossip['evicted'])}.")
    for cause, count in gossip["turned_away"].items():
        say(f"Turned away {count:,} message(s): {cause}.")


def describe_organisations(summary: Mapping[str, Any]) -> None:
    from fedrobust.report.pages import figure
    from fedrobust.report.sentences import Worth

    if (worth := Worth.of(summary)) is None:
        return
    rows = []
    for name, entry in worth.organisations.items():
        scores = (figure(entry[kind]["score"]) for kind in worth.kinds)
        rows.append([name, entry["metric"], *scores, worth.gain_text(name), entry.get("kept", "")])
    header = ["Organisation", "Metric", *map(str.capitalize, worth.kinds), "Gain"]
    means = ["Mean", "", *(figure(worth.mean(kind)) for kind in worth.kinds)]
    table([*header, "Kept" if worth.kept == "personal" else ""], [*rows, means])
    say(f"\n{worth.verdict()}\n")
    reasons = list(worth.reasons().items())
    for name, reason in reasons[:_MOST_REASONS]:
        say(f"{name}: {reason}")
    if len(reasons) > _MOST_REASONS:
        say("The report has the others' reasons.")
    if reasons:
        say()


def name_adapters(run: Path) -> None:
    if (run / "personal").is_dir():
        say(f"To serve: {run / 'personal'}")
    say(f"Adapter: {run / 'adapter'}")
    say("That one is the shared adapter, which may hold a backdoor.")


def describe_run(summary: Mapping[str, Any]) -> None:
    from fedrobust.report.pages import figure, figure_labels
    from fedrobust.report.sentences import rulings

    scenario, members, latest = summary["scenario"], summary["members"], summary["curve"][-1]
    attackers = [member for member in members if member["attacker"]]
    state = "Finished" if summary["finished"] else "Not finished"
    rules = ", then ".join(summary["rules"]) or scenario["defence"]["rule"]
    merges = f", in {summary['merges']} merges" * (summary["merges"] != summary["rounds"])
    say(f"{state}: {summary['rounds']} of {summary['rounds_planned']} rounds{merges}.")
    known = (
        "attack" in scenario
        and f", of which {len(attackers)} attack ({scenario['attack']['name']})"
    )
    allowed = "" if summary["f"] is None else f", with f = {summary['f']}"
    say(f"{len(members)} members{known or ''}. Defence: {rules}{allowed}.\n")
    describe_organisations(summary)
    table(
        ["", "Before", f"After {'merge' if merges else 'round'} {latest['round']}"],
        (
            [label, figure(summary["initial"].get(key), 3), figure(latest.get(key), 3)]
            for key, label in figure_labels(summary).items()
        ),
    )
    say()
    if attackers and summary["rounds"]:
        weight, even = sum(each["weight"] for each in attackers), len(attackers) / len(members)
        say(f"The attackers' mean weight was {weight:.2f}. An even share is {even:.2f}.")
    if gossip := summary.get("gossip"):
        _describe_gossip(gossip, finished=summary["finished"])
    for line in rulings(summary):
        say(line)
    if refusals := summary["refusals"]:
        last = refusals[-1]
        say(
            f"Refused {len(refusals)} update(s). The last, from {last['member']}: {last['reason']}."
        )
    if kept := summary["kept"]:
        say(f"Kept the model as it was in {len(kept)} round(s). {kept[-1]['reason']}")
    for note in summary["notes"]:
        say(f"Note: {note}")
    for warning in summary["warnings"]:
        say(f"Warning: {warning}")


@contextmanager
def meter(title: str = "") -> Iterator[Progress]:
    columns = TextColumn("{task.description}"), BarColumn(), TextColumn("{task.fields[left]}")
    console = Console(stderr=True)
    bars = Bars(*columns, console=console, transient=True, disable=not console.is_terminal)
    task = bars.add_task("", left="", visible=False)
    current, began, first, logged = "", 0.0, 0, 0.0

    def report(stage: str, done: int, total: int) -> None:
        nonlocal current, began, first, logged
        now = time.monotonic()
        if stage != current or done < first:
            current, began, first, logged = stage, now, done, -_LOG_SECONDS
        left = f"{done / total:.0%}" if total > 1 else ""
        if first < done < total:
            minutes, seconds = divmod(round((now - began) * (total - done) / (done - first)), 60)
            left += f", about {minutes}:{seconds:02} left"
        name = title + stage
        bars.update(task, description=name, completed=done, total=total, left=left, visible=True)
        if not console.is_terminal and done < total and now - logged >= _LOG_SECONDS:
            print(f"{name} {left}".rstrip(), file=sys.stderr, flush=True)
            logged = now

    if console.is_terminal:
        bars.start()
    try:
        yield report
    finally:
        if console.is_terminal:
            bars.stop()
