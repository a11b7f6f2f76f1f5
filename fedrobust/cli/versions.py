"""``fedrobust versions``: list a member's personal adapters, compare them, and go back to one.

Each run that the member has finished leaves one version, in that run's ``personal/``.
"""

from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from fedrobust.cli.options import Json
from fedrobust.cli.output import print_json, print_stderr, progress_meter, say, table
from fedrobust.errors import InputError

if TYPE_CHECKING:
    from fedrobust.runtimes.run_list import RunList


def versions(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="Your folder, or your file.")],
    data: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Score every version on these rows.")
    ] = None,
    use: Annotated[
        int | None,
        typer.Option(metavar="N", help="Serve version N, and go on from it in the next run."),
    ] = None,
    as_json: Json = False,
) -> None:
    """List your personal adapters, one from each run. Compare them, or go back to one."""
    from fedrobust.ledger.verification import PERSONAL
    from fedrobust.lora.folder import WEIGHTS
    from fedrobust.runtimes.node.personal import has_personal
    from fedrobust.runtimes.node.settings import find_settings_file
    from fedrobust.runtimes.run_list import RunList

    runs = RunList(find_settings_file(folder))
    by_number = {number: run for number, run in enumerate(runs.folders(), 1) if has_personal(run)}
    if not by_number:
        raise InputError(
            f"{folder} has no personal adapter yet. Name the folder of a member or a peer that has "
            "finished a run."
        )
    if use is not None and use not in by_number:
        raise InputError(f"There is no version {use}. Choose from {list(by_number)}.")

    listed: list[dict[str, Any]] = []
    for number, run in by_number.items():
        written = datetime.fromtimestamp((run / PERSONAL / WEIGHTS).stat().st_mtime).astimezone()
        listed.append({"version": number, "path": str(run / PERSONAL), "date": f"{written:%F}"})
    if data:
        _add_scores(listed, runs, data)
    if use is not None:
        runs.go_back_to(by_number[use])
    for version in listed:
        version["in_use"] = by_number[version["version"]] == runs.in_use()

    if as_json:
        print_json({"versions": listed})
    else:
        _show(listed)


def _add_scores(listed: list[dict[str, Any]], runs: "RunList", data: Path) -> None:
    """Score each version on the rows of ``data``, which are read as the member's own are."""
    from fedrobust.data.reader import read_whole
    from fedrobust.runtimes.node.settings import load_node_file
    from fedrobust.training.metrics import metric_for

    settings = load_node_file(runs.settings_file, runs.keys_of_latest())
    rows, notes = read_whole(data, data, settings.data, "test")
    metric = metric_for(settings.evaluation.metric, rows)
    for note in notes:
        print_stderr(f"Note: {note}")

    from fedrobust.api.tuned import TunedModel  # transformers takes seconds to import

    with progress_meter() as progress:
        for version in listed:
            figures, _ = TunedModel.load(Path(version["path"]), None).evaluate(
                rows, metric, progress
            )
            version |= {"metric": metric, "score": figures["score"], "loss": figures["loss"]}


def _show(listed: list[dict[str, Any]]) -> None:
    from fedrobust.report.pages import format_number

    metric = listed[0].get("metric")
    score_headers = [f"Score ({metric})", "Loss"] if metric else []
    rows = []
    for version in listed:
        scores = [format_number(version[key], 3) for key in ("score", "loss") if metric]
        mark = "in use" if version["in_use"] else ""
        rows.append([version["version"], version["date"], version["path"], *scores, mark])
    table(["Version", "Date", "Adapter", *score_headers, ""], rows)
    in_use = [version["path"] for version in listed if version["in_use"]]
    if in_use:
        say(f"\nTo serve: {in_use[0]}")
