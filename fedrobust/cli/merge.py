"""``fedrobust merge``: merge PEFT folders robustly, and print each folder's weight.

The work is done in ``api/folder_merges.py``. This file reads the options and prints the result.
"""

import secrets
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from fedrobust import plug_ins
from fedrobust.cli.options import Json
from fedrobust.cli.output import print_json, say, table

if TYPE_CHECKING:
    from fedrobust.federation.pipeline import Result


def merge(
    folders: Annotated[list[str], typer.Argument(metavar="ADAPTER_DIR...", help="PEFT folders.")],
    out: Annotated[Path, typer.Option(metavar="DIR", help="The PEFT folder to write.")],
    rule: Annotated[
        str | None, typer.Option(help="A rule or a chain, if not the default defence.")
    ] = None,
    f: Annotated[
        int | None,
        typer.Option("--f", min=0, help="How many may be hostile. By default, under a third."),
    ] = None,
    base: Annotated[
        str | None, typer.Option(metavar="DIR", help="The adapter that they all started from.")
    ] = None,
    rank: Annotated[
        int | None,
        typer.Option(min=1, max=1024, help="The result's rank, if not the base's or the largest."),
    ] = None,
    filters: Annotated[
        list[str] | None, typer.Option("--filter", help="An update filter to run before the rule.")
    ] = None,
    seed: Annotated[
        int | None,
        typer.Option(min=0, help="For a rule that draws at random. By default a new one."),
    ] = None,
    overwrite: Annotated[
        bool, typer.Option("--overwrite", help="Replace an adapter that no merge wrote.")
    ] = False,
    device: Annotated[str, typer.Option(help="cpu, or a CUDA GPU such as cuda:1.")] = "auto",
    as_json: Json = False,
) -> None:
    """Merge LoRA adapters robustly, without loading a model."""
    # These load torch, which `--help` and the other commands should not wait for.
    from fedrobust.aggregation import chain
    from fedrobust.api.folder_merges import check_overwrite, check_paths, merge_folders
    from fedrobust.federation.defence import Defence
    from fedrobust.settings import validate
    from fedrobust.training.devices import merge_device
    from fedrobust.training.settings import Hardware

    plug_ins.search_in(Path())  # so that `mylab:Rule` finds mylab.py in the working folder
    steps = chain.rule(chain.DEFAULT_RULE if rule is None else rule, f=f, filters=filters or ())
    if rule is None:  # the default rule comes with the default filters
        steps = Defence().for_roster(steps, len(folders)).rule
    check_paths(folders, base, out)
    replaces_adapter = check_overwrite(out, overwrite=overwrite)
    hardware = validate(Hardware, {"device": device}, "--device")
    chosen_device = merge_device(hardware.device)
    if seed is None:
        seed = secrets.randbits(63)

    result = merge_folders(folders, steps, base, rank, seed, out, chosen_device)

    if as_json:
        print_json(
            {
                "rule": str(steps),
                "f": result.f,
                "weights": result.weights,
                "rejected": result.rejected,
                "reasons": result.reasons,
                "filters": list(steps.filters),
                "replaced": replaces_adapter,
                "out": str(out),
            }
        )
        return
    _print_weights(folders, result)
    merged_count = len(folders) - len(result.rejected)
    say(f"\nMerged {merged_count} of {len(folders)} with {steps} and f = {result.f}, into {out}")
    if replaces_adapter:
        say("It replaced the adapter that was there.")


def _print_weights(folders: list[str], result: "Result") -> None:
    reasons = result.reasons | result.rejected
    rows = [
        [folder, f"{weight:.3f}", reasons.get(folder, "")]
        for folder, weight in zip(folders, result.weights, strict=True)
    ]
    table(["Folder", "Weight", "Refused, or lowered, because"], rows)
