"""Print what ``fedrobust status`` says about a member's folder, and about running processes.

``live`` is the content of a process's ``live.json``. A node, an enrolment desk, a gossip peer and
a server each write different keys there, so each has a function here.
"""

import time
from collections.abc import Mapping
from typing import Any

from fedrobust.cli.output import say, table

_MAX_ROUNDS_SHOWN = 20


def describe_member(summary: Mapping[str, Any]) -> None:
    """Print a member's summary: its last rounds, and the adapter that it kept."""
    from fedrobust.report.pages import format_number

    name = summary["organisation"] or "This node"
    state = "has finished" if summary["finished"] else "has not finished"
    say(f"{name} has made {summary['updates']} update(s). The run {state}.")

    if summary["rounds"]:
        headings = ["Round", "Loss on own rows", "Exact match", "Weight", "Even share", "Reason"]
        rows = [
            [
                entry["round"],
                format_number(entry["loss"], 3),
                format_number(entry["accuracy"]),
                format_number(entry["weight"]),
                format_number(entry["even"]),
                entry["reason"],
            ]
            for entry in summary["rounds"][-_MAX_ROUNDS_SHOWN:]
        ]
        say()
        table(headings, rows)

    if summary["validation"]:
        rows = [
            [candidate, format_number(score), "kept" if candidate == summary["kept"] else ""]
            for candidate, score in summary["validation"].items()
        ]
        say()
        table(["Adapter", f"Validation score ({summary['metric']})", ""], rows)

    if summary["reason"]:
        say(f"\n{summary['reason']}")
    say()


def describe_node(live: Mapping[str, Any]) -> None:
    progress = "" if live["progress"] is None else f" ({live['progress']:.0%})"
    say(f"{_time_ago(live['time'])} the node was {live['phase']}{progress}.")
    if live["error"]:
        say(f"Last error: {_format_error(live['error'])}")


def describe_desk(live: Mapping[str, Any]) -> None:
    say(f"{_time_ago(live['time'])} the host was taking applications.\n")
    table(["Organisation", "Standing"], live["organisations"].items())


def describe_peer(live: Mapping[str, Any]) -> None:
    say(f"\n{_time_ago(live['time'])} the peer was {live['phase']}.\n")
    rows = [
        [
            neighbour["organisation"],
            "yes" if neighbour["linked"] else "no",
            neighbour["step"] or "",
            _format_transfer(neighbour.get("transfer")),
        ]
        for neighbour in live["neighbours"]
    ]
    table(["Neighbour", "Linked", "Step", "Transfer"], rows)
    _describe_refusals(live)


def describe_server(live: Mapping[str, Any]) -> None:
    say(f"\nThe server was last heard from {_time_ago(live['time'])}.")
    say(f"The model is at version {live['version']}, and the roster at {live['roster_version']}.")
    if live.get("awaits_second_server"):
        say("It is waiting for the second server. If that lasts, ask whether that is running.")
    say(f"The next merge has {live['answers']} answer(s), and needs {live['needed']}.\n")
    rows = [
        [
            node["organisation"],
            node["node"],
            "yes" if node["live"] else "no",
            node["state"],
            "" if node["version"] is None else node["version"],
            "" if node["staleness"] is None else node["staleness"],
            _format_transfer(node.get("transfer")),
            _format_error(node.get("error")),
        ]
        for node in live["nodes"]
    ]
    table(
        ["Organisation", "Node", "Live", "State", "Version", "Staleness", "Transfer", "Last error"],
        rows,
    )
    _describe_refusals(live)


def _describe_refusals(live: Mapping[str, Any]) -> None:
    for cause, count in live["turned_away"].items():
        say(f"Turned away {count:,} request(s): {cause}.")


def _format_transfer(transfer: Mapping[str, Any] | None) -> str:
    if not transfer:
        return ""
    share_done = transfer["done"] / transfer["size"]
    return f"{transfer['direction']}, {share_done:.0%} of {transfer['size'] / 1e6:,.1f} MB"


def _format_error(error: Mapping[str, Any] | None) -> str:
    if not error:
        return ""
    return f"{_time_ago(error['time'])}: {error['message']}"


def _time_ago(unix_time: float) -> str:
    return f"{max(0, time.time() - unix_time):.0f} s ago"
