"""What ``status`` says of a node's folder, and of a process that is running."""

import time
from collections.abc import Mapping
from typing import Any

from fedrobust.cli.output import say, table

_LAST_ROUNDS = 20


def describe_member(summary: Mapping[str, Any]) -> None:
    from fedrobust.report.pages import figure

    name = summary["organisation"] or "This node"
    state = "has finished" if summary["finished"] else "has not finished"
    say(f"{name} has made {summary['updates']} update(s). The run {state}.")
    if rounds := summary["rounds"][-_LAST_ROUNDS:]:
        say()
        shares = ("accuracy", "weight", "even")
        table(
            ["Round", "Loss on own rows", "Exact match", "Weight", "Even share", "Reason"],
            (
                [
                    each["round"],
                    figure(each["loss"], 3),
                    *(figure(each[k]) for k in shares),
                    each["reason"],
                ]
                for each in rounds
            ),
        )
    if scores := summary["validation"]:
        say()
        rows = (
            [kind, figure(own), "kept" * (kind == summary["kept"])] for kind, own in scores.items()
        )
        table(["Adapter", f"Validation score ({summary['metric']})", ""], rows)
    if summary["reason"]:
        say(f"\n{summary['reason']}")
    say()


def describe_node(now: Mapping[str, Any]) -> None:
    share = "" if now["progress"] is None else f" ({now['progress']:.0%})"
    say(f"{_ago(now['time'])} the node was {now['phase']}{share}.")
    if now["error"]:
        say(f"Last error: {_error(now['error'])}")


def describe_desk(now: Mapping[str, Any]) -> None:
    say(f"{_ago(now['time'])} the host was taking applications.\n")
    table(["Organisation", "Standing"], now["organisations"].items())


def describe_peer(now: Mapping[str, Any]) -> None:
    say(f"\n{_ago(now['time'])} the peer was {now['phase']}.\n")
    rows = (
        [n["organisation"], "yes" if n["linked"] else "no", n["step"] or "", _transfer(n)]
        for n in now["neighbours"]
    )
    table(["Neighbour", "Linked", "Step", "Transfer"], rows)
    _describe_refusals(now)


def describe_server(now: Mapping[str, Any]) -> None:
    say(f"\nThe server was last heard from {_ago(now['time'])}.")
    say(f"The model is at version {now['version']}, and the roster at {now['roster_version']}.")
    say(f"The next merge has {now['answers']} answer(s), and needs {now['needed']}.\n")
    rows = []
    for node in now["nodes"]:
        figures = ("" if node[key] is None else node[key] for key in ("version", "staleness"))
        live, trouble = "yes" if node["live"] else "no", _error(node.get("error"))
        rows.append(
            [
                node["organisation"],
                node["node"],
                live,
                node["state"],
                *figures,
                _transfer(node),
                trouble,
            ]
        )
    table(
        ["Organisation", "Node", "Live", "State", "Version", "Staleness", "Transfer", "Last error"],
        rows,
    )
    _describe_refusals(now)


def _describe_refusals(now: Mapping[str, Any]) -> None:
    for cause, count in now["turned_away"].items():
        say(f"Turned away {count:,} request(s): {cause}.")


def _transfer(party: Mapping[str, Any]) -> str:
    if not (own := party.get("transfer")):
        return ""
    return f"{own['direction']}, {own['done'] / own['size']:.0%} of {own['size'] / 1e6:,.1f} MB"


def _error(error: Mapping[str, Any] | None) -> str:
    return f"{_ago(error['time'])}: {error['message']}" if error else ""


def _ago(moment: float) -> str:
    return f"{max(0, time.time() - moment):.0f} s ago"
