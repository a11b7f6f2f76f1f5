"""``fedrobust doctor``, which runs one of two checks, according to its argument.

Given a model or nothing, it says what this machine can train (``api/capacity.py``). Given an
invitation or a member's folder or file, it tries each step of reaching that federation
(``runtimes/reach.py``).
"""

from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

import typer

from fedrobust.cli.options import Authority, Json
from fedrobust.cli.output import print_json, say, table

_CHECK_FAILED = 3
"""The exit code if the model does not fit, or the federation cannot be reached."""


def doctor(
    model: Annotated[
        str | None,
        typer.Argument(
            metavar="[MODEL|INVITATION|DIR]",
            help="A base model. Or an invitation, or a member's folder or file.",
        ),
    ] = None,
    device: Annotated[str, typer.Option(help="As model.device, such as cuda:0,cuda:1.")] = "auto",
    max_length: Annotated[int, typer.Option(min=16, help="The most tokens in a row.")] = 512,
    rank: Annotated[int, typer.Option(min=1, max=1024, help="LoRA's rank.")] = 16,
    authority: Authority = None,
    as_json: Json = False,
) -> None:
    """Say what this machine can train, or which step of reaching a federation fails."""
    if model and _names_a_federation(model):
        _check_federation(model, authority, as_json)
    else:
        _check_machine(model, device, max_length, rank, as_json)


def _check_machine(
    model: str | None, device: str, max_length: int, rank: int, as_json: bool
) -> None:
    from fedrobust.api import capacity
    from fedrobust.settings import validate
    from fedrobust.training import devices
    from fedrobust.training.settings import ModelSettings

    keys = {"device": device, "max_length": max_length}
    if model is not None:
        keys["name"] = model
    settings = validate(ModelSettings, keys, "doctor")
    devices.named(settings.device)  # raises if a device is not there
    machine = capacity.machine()
    needs = None if model is None else capacity.needs(settings, rank)

    if as_json:
        print_json(machine | {"model": needs})
    else:
        _print_machine(machine)
        if needs:
            _print_needs(needs)
        else:
            say("\nName a model to see what it needs.")
    if needs and not any(way["fits"] for way in needs["ways"]):
        raise typer.Exit(_CHECK_FAILED)


def _names_a_federation(text: str) -> bool:
    """Whether the argument is an invitation, or a member's file or folder, and not a model."""
    from fedrobust.runtimes.enrolment.invitations import is_invitation
    from fedrobust.runtimes.node.settings import find_settings_file

    if is_invitation(text) or text.endswith(".toml"):
        return True
    return Path(text).is_dir() and find_settings_file(Path(text)).exists()


def _check_federation(text: str, authority: Path | None, as_json: bool) -> None:
    from fedrobust.runtimes import reach
    from fedrobust.runtimes.enrolment.invitations import Invitation, is_invitation
    from fedrobust.runtimes.node.settings import MemberFile, load_node_file

    if is_invitation(text):
        steps = list(reach.check_invitation_route(Invitation.parse(text), authority))
    else:
        settings = load_node_file(Path(text))
        if isinstance(settings, MemberFile):
            steps = list(reach.check_member_route(settings))
        else:
            steps = list(reach.check_peer_route(settings))

    all_ok = all(step.ok for step in steps)
    if as_json:
        print_json({"ok": all_ok, "steps": [asdict(step) for step in steps]})
    else:
        rows = [
            [step.address, step.step, "ok" if step.ok else "FAILS", step.detail] for step in steps
        ]
        table(["Address", "Step", "", "Found"], rows)
    if not all_ok:
        raise typer.Exit(_CHECK_FAILED)


def _print_machine(machine: Mapping[str, Any]) -> None:
    say(", ".join(f"{package} {version}" for package, version in machine["versions"].items()))
    missing_extras = [extra for extra, installed in machine["extras"].items() if not installed]
    if missing_extras:
        say(f"Extras that are not installed: {', '.join(missing_extras)}.")
    if not machine["cuda"]:
        say("This build of torch has no CUDA, so it cannot see an NVIDIA GPU.")
    say()
    rows = []
    for device in machine["devices"]:
        memory = f"{device['free_gb']:.1f} of {device['total_gb']:.1f}"
        rows.append([device["device"], device["name"], device["dtype"], memory])
    table(["Device", "Name", "Holds models in", "Free memory, GB"], rows)


def _print_needs(needs: Mapping[str, Any]) -> None:
    say(
        f"\n{needs['name']} has {needs['parameters']:,} parameters. Estimates for "
        f"LoRA of rank {needs['rank']} on every linear module, with rows of up to "
        f"{needs['max_length']:,} tokens, on {needs['device']}:\n"
    )
    rows = (
        [
            _describe_way(way),
            *map(_describe_stage, way["stages"].values()),
            f"{way['tokens_per_second']:,.0f}",
            f"{1e6 / way['tokens_per_second'] / 60:,.1f}",
        ]
        for way in needs["ways"]
    )
    stages = [f"{stage.capitalize()}, GB" for stage in needs["ways"][0]["stages"]]
    table(["With", *stages, "Trained tokens a second", "Minutes for a million"], rows)
    say("\nMemory is for one row. Screening, review and audit score rows; evaluating and")
    say("distilling also generate. A stage takes more rows at once only if they fit.")
    fitting = [way for way in needs["ways"] if way["fits"]]
    if fitting:
        say(f"\nEvery stage fits with {_describe_way(fitting[0])}.")
    else:
        say("\nIt does not fit. Name more GPUs in --device, lower --max-length, or choose another.")


def _describe_stage(stage: Mapping[str, Any]) -> str:
    return f"{stage['gb']:.1f}, {'fits' if stage['fits'] else 'too much'}"


def _describe_way(way: Mapping[str, Any]) -> str:
    """Say in words which settings one of ``capacity.needs``'s ways to train takes."""
    parts = []
    if way["four_bit"]:
        parts.append("model.four_bit")
    if way["checkpointing"]:
        parts.append("train.checkpointing")
    if way["parallel"] == "layers":
        parts.append("its layers spread over the devices")
    return " and ".join(parts) or "the default settings"
