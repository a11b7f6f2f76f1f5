"""Screening from Python."""

import os
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, get_args

from fedrobust.data.reader import Source, read_samples
from fedrobust.data.rows import Reading
from fedrobust.data.samples import require_json_lines_name
from fedrobust.errors import InputError, RefusedError, quote, suggest
from fedrobust.files import cache_folder
from fedrobust.outputs import Output, output_file, require_apart
from fedrobust.progress import Progress, silent
from fedrobust.screening.cache import Cache
from fedrobust.screening.groups import DetectorName, Group
from fedrobust.training.settings import DEFAULT_MODEL, ModelSettings

if TYPE_CHECKING:
    from fedrobust.screening.inspection import Inspection
    from fedrobust.screening.signatures import Claims

File = str | os.PathLike[str]


@dataclass(frozen=True)
class Screening:
    """What a screen found. Samples are numbered from 0, in the order in which they are read."""

    flagged: list[int] = field(repr=False)
    scores: list[float] = field(repr=False)
    """One for each sample, from 0 to 1. Those of flagged samples are at least 0.5."""
    groups: list[Group]
    notes: list[str]
    written: dict[str, Path]
    """Any of ``kept``, ``quarantine``, ``report`` and ``signatures``."""


def screen(
    source: Source,
    out: File | None = None,
    *,
    model: File = DEFAULT_MODEL,
    detector: DetectorName = "triggers",
    allow: File | None = None,
    share: File | None = None,
    signatures: Sequence[File] = (),
    f: int | None = None,
    cache: File | None = None,
    prompt: str | None = None,
    response: str | None = None,
    skip_bad: bool = False,
    overwrite: bool = False,
    progress: Progress = silent,
) -> Screening:
    """Find backdoored samples. The source is never changed.

    Args:
        source: A path, a ``datasets.Dataset`` or any iterable of rows.
        out: A file for the kept samples. The quarantine and the report are written beside it.
        model: The base model: its name on the hub, or a folder.
        detector: ``graceful`` is a baseline that always drops something.
        allow: An allow-list, whose groups are kept.
        share: A file to write signatures to, for other organisations.
        signatures: One such file from each other organisation.
        f: How many of those may lie. By default the most below a third of all.
        cache: Where spectra are kept. By default ``fedrobust`` in the user's cache folder.
        prompt: The prompt's column, where the names are not among the known ones.
        response: The answer's column.
        skip_bad: Go on past broken rows, and count them in the notes.
        overwrite: Replace outputs that exist. Otherwise only an earlier screen's are replaced.
        progress: Called with a stage's name, the units done and the units in all.
    """
    if detector not in (names := get_args(DetectorName)):
        raise InputError(f"There is no detector {quote(detector)}. {suggest(str(detector), names)}")
    if detector == "graceful" and (allow or share or signatures):
        raise InputError("The graceful detector finds no triggers to allow or share. Leave it out.")
    if f is not None and f < 0:
        raise InputError(f"f is {f}. It must be 0 or more.")
    theirs = list(dict.fromkeys(Path(path).resolve() for path in signatures))
    if share and Path(share).resolve() in theirs:
        raise InputError(f"{share} holds your own signatures. Pass only other organisations'.")
    outputs = _outputs(out, share, source, [allow, *theirs], overwrite=overwrite)
    reading = Reading()
    columns: dict[str, Any] = {"prompt": prompt, "response": response, "skip_bad": skip_bad}
    samples = list(read_samples(source, **columns, reading=reading, preferences=True))
    notes = [f"Skipped {reading.skipped:,} broken row(s)."] * bool(reading.skipped)
    notes += [*reading.problems, *reading.notes]

    # the libraries take seconds to import
    from fedrobust.screening import signatures as shared
    from fedrobust.screening.allow_list import AllowList

    allowed, others = AllowList.read(allow), _claims(theirs, notes)
    with closing(Cache(Path(cache) if cache else cache_folder())) as kept:
        progress("Loading the model", 0, 1)
        from fedrobust.screening.inspection import Inspection
        from fedrobust.screening.probe import Probe

        probe = Probe.load(ModelSettings(name=os.fspath(model)), kept)
        found = Inspection(samples, probe, allowed, detector, progress)
        own = found.claims() if share or others else {}
    found.heed(shared.confirmed(own, others, len(theirs) // 3 if f is None else f))
    notes += found.notes
    if share:
        outputs["signatures"].write(shared.encode(own))
    if out:
        _write(found, notes, outputs)
    written = {name: output.path for name, output in outputs.items()}
    return Screening(found.flagged, found.scores(), found.groups, notes, written)


def _outputs(
    out: File | None,
    share: File | None,
    source: Source,
    other_inputs: list[object],
    *,
    overwrite: bool,
) -> dict[str, Output]:
    paths = {"signatures": Path(share)} if share else {}
    if out:
        require_json_lines_name(Path(out))
        stem = os.fspath(out).removesuffix(".jsonl")
        beside = {"quarantine": Path(f"{stem}.quarantine.jsonl"), "report": Path(f"{stem}.html")}
        paths = {"kept": Path(out)} | beside | paths
    if share and out:
        require_apart(Path(share), [paths["kept"], *beside.values()])
    inputs = [source, *other_inputs]
    return {
        name: output_file(path, inputs=inputs, sources=[source], overwrite=overwrite)
        for name, path in paths.items()
    }


def _claims(paths: list[Path], notes: list[str]) -> list["Claims"]:
    from fedrobust.screening.signatures import read

    claims = []
    for path in paths:
        try:
            claims.append(read(path))
        except RefusedError as refusal:
            notes.append(f"{path} was passed over: {refusal}.")
    return claims


def _write(found: "Inspection", notes: list[str], outputs: dict[str, Output]) -> None:
    """The quarantine first, so that no sample is ever in neither file."""
    from fedrobust.report.screen import screen_page

    flagged = set(found.flagged)
    for name, side in (("quarantine", True), ("kept", False)):
        with outputs[name].writing() as file:
            for index, sample in enumerate(found.samples):
                if (index in flagged) == side:
                    file.write(f"{sample.to_json()}\n".encode())
    outputs["report"].write(screen_page(found, notes))
