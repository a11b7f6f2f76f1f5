"""A robust merge of PEFT folders. No model is loaded or downloaded."""

import json
import os
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from fedrobust import files
from fedrobust.aggregation.admission import Layout, majority
from fedrobust.aggregation.chain import Chain
from fedrobust.api.merges import list_refusals
from fedrobust.errors import InputError, RefusedError, TooFewError, quote
from fedrobust.federation.pipeline import Result, RoundPipeline
from fedrobust.identity.signing import digest
from fedrobust.lora import base_models
from fedrobust.lora.experts import restacked
from fedrobust.lora.folder import CONFIG, PREFIX, WEIGHTS, Folder, module_name, read_folder
from fedrobust.lora.publishing import folder_files, plain_config, renamed
from fedrobust.lora.state_dicts import factor_pairs
from fedrobust.outputs import require_writable

_CARRIED = {
    "task_type": None,
    "fan_in_fan_out": False,
    "bias": "none",
    "modules_to_save": None,
    "ensure_weight_tying": False,
}
"""The config keys that a merge keeps, with PEFT's defaults. Others could name code to import."""

_RECORD = "merge.json"
_WIDENED = (torch.float16, torch.bfloat16, torch.float64)


def merge_folders(
    paths: Sequence[str],
    rule: Chain,
    base: str | None,
    rank: int | None,
    seed: int,
    out: Path,
    device: torch.device | None = None,
) -> Result:
    """Write the merge to ``out``, in float32 and at scale 1. Refusals are keyed by path."""
    folders, rejected = {}, {}
    for path in paths:
        try:
            folders[path] = _read(path, flat=rule.flat)
        except RefusedError as refusal:
            rejected[path] = str(refusal)
    if not folders:
        raise InputError(f"No folder can be merged.{list_refusals(rejected)}")
    start = None if base is None else _read_base(base, flat=rule.flat)
    model = _base_model(folders, start, rejected)
    folders = {path: folder for path, folder in folders.items() if path not in rejected}
    modules = _usual_modules([start] if start else [*folders.values()])
    folders = {path: _spelt_as(folder, modules) for path, folder in folders.items()}

    tensors = [folder.tensors for folder in folders.values()]
    origin = None if start is None else _at_unit_scale(start).tensors
    layout = Layout.expected(tensors, origin, flat=rule.flat)
    centre = {} if origin else _centre(tensors, layout)
    members = [path for path in paths if os.path.isdir(path)]  # noqa: PTH112 (a README is no member)
    pipeline = RoundPipeline(
        rule, layout, origin, members=members, collected=True, rank=rank, device=device
    )
    pipeline.rejected |= {path: rejected[path] for path in members if path in rejected}
    for path, folder in folders.items():
        pipeline.admit(path, _shifted(folder.tensors, centre, -1), folder.scales)
    try:
        result = pipeline.merge(seed)
    except TooFewError as error:
        raise TooFewError(f"{error}{list_refusals(rejected | pipeline.rejected)}") from None
    merged = _shifted(result.merged, centre, 1)
    admitted = [folder for path, folder in folders.items() if path in pipeline.admitted]
    named = [folder.parameters for folder in admitted]
    config = plain_config(merged, 1.0, model, max(named, key=named.count), **_carried(admitted))
    contents = folder_files(config, merged)
    files.write_all(out, contents)
    how = {"rule": str(rule), "filters": list(rule.filters), "f": result.f, "seed": seed}
    files.write_json(out / _RECORD, {"format": 1, **how, "weights": digest(contents[WEIGHTS])})
    weights, rejected = dict(zip(members, result.weights, strict=True)), rejected | result.rejected
    return replace(
        result,
        merged=restacked(merged),
        weights=[weights.get(path, 0.0) for path in paths],
        rejected={path: rejected[path] for path in paths if path in rejected},
    )


def holds_adapter(out: Path, *, overwrite: bool) -> bool:
    """Without ``overwrite``, one that is there must be an earlier merge, as that was written."""
    if not (found := [*out.glob("adapter_*")] if os.path.isdir(out) else []):  # noqa: PTH112
        return False
    with suppress(OSError, ValueError, LookupError, TypeError):
        overwrite |= json.loads((out / _RECORD).read_bytes())["weights"] == digest(
            (out / WEIGHTS).read_bytes()
        )
    if not overwrite:
        raise InputError(
            f"--out {out} holds {min(found).name}, which is not from an earlier merge. Name "
            "another folder, or give --overwrite."
        )
    return True


def check_paths(paths: Sequence[str], base: str | None, out: Path) -> None:
    seen = {Path(base).resolve()} if base else set()
    places = [Path(path).resolve() for path in paths]
    for index, place in enumerate(places):
        if place in places[:index]:
            raise InputError(f"{paths[index]} is named twice, and would count twice. Name it once.")
    if out.resolve() in {*places, *seen}:
        raise InputError(
            f"--out {out} is one of the inputs, which it would overwrite. Name another."
        )
    if out.is_file():
        raise InputError(f"--out {out} is a file. Name a folder.")
    if (out / "config.json").exists():
        raise InputError(f"--out {out} holds a model, which an adapter would change. Name another.")
    require_writable(out / WEIGHTS)


def _read(path: str, *, flat: bool) -> Folder:
    folder = read_folder(Path(path))
    saved = folder.config.get("modules_to_save") or []
    if not isinstance(saved, list) or not all(isinstance(name, str) for name in saved):
        raise RefusedError(f"modules_to_save in {CONFIG} is not a list of names")
    tensors = {key: t.float() if t.dtype in _WIDENED else t for key, t in folder.tensors.items()}
    folder = replace(folder, tensors=tensors)
    return _at_unit_scale(folder) if flat else folder


def _read_base(path: str, *, flat: bool) -> Folder:
    try:
        return _read(path, flat=flat)
    except RefusedError as refusal:
        raise InputError(f"--base {path} cannot be used: {refusal}.") from None


def _at_unit_scale(folder: Folder) -> Folder:
    tensors = dict(folder.tensors)
    for a, b in factor_pairs(tensors).items():
        if tensors[b].dtype == torch.float32:  # admission refuses any other
            tensors[b] = tensors[b] * folder.scales[a]
    return replace(folder, tensors=tensors, scales=dict.fromkeys(folder.scales, 1.0))


def _base_model(
    folders: dict[str, Folder], start: Folder | None, rejected: dict[str, str]
) -> str | None:
    """The base model of ``start``, or of the majority. Folders made for another are rejected."""
    names = {path: folder.base_model for path, folder in folders.items() if folder.base_model}
    chosen = start.base_model if start else None
    known = {*names.values(), *filter(None, [chosen])}
    same = {name: base_models.identity(name, known) for name in known}
    if not chosen and names:
        usual = majority(map(same.get, names.values()), f"base models, {_listed(names)}")
        chosen = base_models.best_name([name for name in names.values() if same[name] == usual])
    for path, name in names.items():
        if chosen and same[name] != same[chosen]:
            rejected[path] = f"its base model is {quote(name)}, not {quote(chosen)}"
    if len(rejected.keys() & folders.keys()) == len(folders):
        raise InputError(f"No folder can be merged.{list_refusals(rejected)}")
    return chosen or None


def _usual_modules(folders: list[Folder]) -> tuple[str, ...]:
    """A tie goes to the longer names, which are those of a multimodal checkpoint's own class."""
    spellings = Counter(tuple(map(module_name, folder.scales)) for folder in folders)
    return max(spellings, key=lambda names: (spellings[names], len("".join(names))))


def _spelt_as(folder: Folder, modules: Sequence[str]) -> Folder:
    tensors, scales = renamed(folder.tensors, modules), renamed(folder.scales, modules)
    return replace(folder, tensors=tensors, scales=scales)


def _listed(names: dict[str, str]) -> str:
    return " and ".join(map(quote, sorted(set(names.values()))[:5]))


def _centre(updates: list[dict[str, Tensor]], layout: Layout) -> dict[str, Tensor]:
    """A stand-in for the base of each fully saved module: the members' median.

    Measured from zero, such a module's size would swamp the factors, and clipping would shrink it.
    """
    factors = {key for pair in factor_pairs(layout.template).items() for key in pair}
    centre = {}
    for key, like in layout.template.items():
        if key not in factors and like.dtype == torch.float32:
            own = (update[key] for update in updates if key in update)
            alike = [t for t in own if (t.shape, t.dtype) == (like.shape, like.dtype)]
            centre[key] = torch.stack(alike).nanmedian(dim=0).values.nan_to_num(0, 0, 0)
    return centre


def _shifted(tensors: dict[str, Tensor], by: dict[str, Tensor], sign: int) -> dict[str, Tensor]:
    fits = {key for key, t in tensors.items() if key in by and _kind(t) == _kind(by[key])}
    return {key: t.add(by[key], alpha=sign) if key in fits else t for key, t in tensors.items()}


def _kind(tensor: Tensor) -> tuple[torch.Size, torch.dtype]:
    return tensor.shape, tensor.dtype


def _carried(folders: list[Folder]) -> dict[str, Any]:
    """Each carried key's commonest value. Saved modules that have no tensors are left out."""
    carried = {}
    for key, default in _CARRIED.items():
        values = sorted((folder.config.get(key, default) for folder in folders), key=repr)
        carried[key] = max(values, key=values.count)
    keys = [f".{key.removeprefix(PREFIX)}" for key in folders[0].tensors]
    saved = [
        name for name in carried["modules_to_save"] or () if any(f"{name}." in k for k in keys)
    ]
    return carried | {"modules_to_save": saved or None}
