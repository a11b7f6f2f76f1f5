"""``fedrobust merge``."""

import secrets
from pathlib import Path
from typing import Annotated

import typer

from fedrobust import plug_ins
from fedrobust.cli.options import Json
from fedrobust.cli.output import emit, say, table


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
    device: Annotated[str, typer.Option(help="cpu, or a CUDA card such as cuda:1.")] = "auto",
    as_json: Json = False,
) -> None:
    """Merge LoRA adapters robustly, without loading a model."""
    from fedrobust.aggregation import chain
    from fedrobust.api.folder_merges import check_paths, holds_adapter, merge_folders
    from fedrobust.federation.defence import Defence
    from fedrobust.settings import validate
    from fedrobust.training.devices import merging_on
    from fedrobust.training.settings import Hardware

    plug_ins.search_in(Path())
    steps = chain.rule(chain.DEFAULT_RULE if rule is None else rule, f=f, filters=filters or ())
    steps = Defence().for_roster(steps, len(folders)).rule if rule is None else steps
    check_paths(folders, base, out)
    replaced = holds_adapter(out, overwrite=overwrite)
    card = merging_on(validate(Hardware, {"device": device}, "--device").device)
    seed = secrets.randbits(63) if seed is None else seed
    result = merge_folders(folders, steps, base, rank, seed, out, card)
    if as_json:
        evidence = {
            "weights": result.weights,
            "rejected": result.rejected,
            "reasons": result.reasons,
            "filters": list(steps.filters),
            "replaced": replaced,
        }
        emit({"rule": str(steps), "f": result.f, **evidence, "out": str(out)})
        return
    table(
        ["Folder", "Weight", "Refused, or lowered, because"],
        (
            [folder, f"{weight:.3f}", (result.reasons | result.rejected).get(folder, "")]
            for folder, weight in zip(folders, result.weights, strict=True)
        ),
    )
    count = len(folders) - len(result.rejected)
    say(f"\nMerged {count} of {len(folders)} with {steps} and f = {result.f}, into {out}")
    if replaced:
        say("It replaced the adapter that was there.")
