"""A robust merge of PEFT folders, for ``fedrobust merge``. No model is loaded or downloaded.

The folders come from different people, so they may differ in rank, scale, dtype, the spelling of
their keys and the name of their base model. ``merge_folders`` brings them to one form, refuses
those that do not belong, runs one ``RoundPipeline``, and writes a PEFT folder.

Before that, ``check_paths`` and ``check_overwrite`` make sure that writing will destroy nothing.
"""

import json
import os
from collections import Counter
from collections.abc import Mapping, Sequence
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
from fedrobust.lora.experts import restack
from fedrobust.lora.folder import CONFIG, PREFIX, WEIGHTS, Folder, module_name, read_folder
from fedrobust.lora.publishing import folder_files, match_module_names, plain_config
from fedrobust.lora.state_dicts import factor_pairs
from fedrobust.outputs import require_writable

_CARRIED_KEYS = {
    "task_type": None,
    "fan_in_fan_out": False,
    "bias": "none",
    "modules_to_save": None,
    "ensure_weight_tying": False,
}
"""The config keys that a merge copies, with PEFT's defaults. Others could name code to import."""

_MERGE_RECORD = "merge.json"
"""Written beside the adapter, to say how it was merged. It holds the hash of the weights."""

_CONVERTED_TO_FLOAT32 = (torch.float16, torch.bfloat16, torch.float64)


def merge_folders(
    paths: Sequence[str],
    rule: Chain,
    base: str | None,
    rank: int | None,
    seed: int,
    out: Path,
    device: torch.device | None = None,
) -> Result:
    """Merge the folders at ``paths``, and write the result to ``out`` in float32 and at scale 1.

    ``base`` is the path of the adapter that they all started from, if any. The result has a weight
    for each path, and its refusals are keyed by path.
    """
    folders, rejected = _read_folders(paths, flat=rule.flat)
    base_folder = None if base is None else _read_base(base, flat=rule.flat)

    # Keep the folders that were made for one base model, and spell their keys alike.
    base_model, mismatched = _choose_base_model(folders, base_folder)
    rejected |= mismatched
    folders = {path: folder for path, folder in folders.items() if path not in rejected}
    _require_any(folders, rejected)
    modules = _commonest_module_names([base_folder] if base_folder else list(folders.values()))
    folders = {path: _rename_modules(folder, modules) for path, folder in folders.items()}

    updates = [folder.tensors for folder in folders.values()]
    base_tensors = None if base_folder is None else _at_unit_scale(base_folder).tensors
    layout = Layout.expected(updates, base_tensors, flat=rule.flat)
    medians = {} if base_tensors else _saved_module_medians(updates, layout)

    # A path that is no folder, such as a README that a wildcard caught, does not count towards n.
    members = [path for path in paths if os.path.isdir(path)]  # noqa: PTH112
    pipeline = RoundPipeline(
        rule,
        layout,
        base_tensors,
        members=members,
        collected_by_hand=True,
        rank=rank,
        device=device,
    )
    pipeline.rejected |= {path: rejected[path] for path in members if path in rejected}
    for path, folder in folders.items():
        pipeline.admit(path, _add_offsets(folder.tensors, medians, sign=-1), folder.scales)
    try:
        result = pipeline.merge(seed)
    except TooFewError as error:
        raise TooFewError(f"{error}{list_refusals(rejected | pipeline.rejected)}") from None
    merged = _add_offsets(result.merged, medians, sign=1)

    admitted = [folder for path, folder in folders.items() if path in pipeline.admitted]
    contents = folder_files(_merged_config(merged, base_model, admitted), merged)
    files.write_all(out, contents)
    record = {
        "format": 1,
        "rule": str(rule),
        "filters": list(rule.filters),
        "f": result.f,
        "seed": seed,
        "weights": digest(contents[WEIGHTS]),
    }
    files.write_json(out / _MERGE_RECORD, record)

    weights = dict(zip(members, result.weights, strict=True))
    rejected |= result.rejected
    return replace(
        result,
        merged=restack(merged),
        weights=[weights.get(path, 0.0) for path in paths],
        rejected={path: rejected[path] for path in paths if path in rejected},
    )


def check_paths(paths: Sequence[str], base: str | None, out: Path) -> None:
    """Raise ``InputError`` if an input is named twice, or if ``out`` is no place for the result."""
    inputs = set()
    for path in paths:
        resolved = Path(path).resolve()
        if resolved in inputs:
            raise InputError(f"{path} is named twice, and would count twice. Name it once.")
        inputs.add(resolved)
    if base:
        inputs.add(Path(base).resolve())

    if out.resolve() in inputs:
        raise InputError(
            f"--out {out} is one of the inputs, which it would overwrite. Name another."
        )
    if out.is_file():
        raise InputError(f"--out {out} is a file. Name a folder.")
    if (out / "config.json").exists():
        raise InputError(f"--out {out} holds a model, which an adapter would change. Name another.")
    require_writable(out / WEIGHTS)


def check_overwrite(out: Path, *, overwrite: bool) -> bool:
    """Return whether writing to ``out`` will replace an adapter.

    Without ``overwrite``, only an earlier merge may be replaced, and any other adapter raises
    ``InputError``.
    """
    adapter_files = list(out.glob("adapter_*")) if os.path.isdir(out) else []  # noqa: PTH112
    if not adapter_files:
        return False
    if not overwrite and not _is_unchanged_merge(out):
        raise InputError(
            f"--out {out} holds {min(adapter_files).name}, which is not from an earlier merge. "
            "Name another folder, or give --overwrite."
        )
    return True


def _is_unchanged_merge(folder: Path) -> bool:
    """Whether the folder's weights are still those that a merge wrote there."""
    try:
        record = json.loads((folder / _MERGE_RECORD).read_bytes())
        return record["weights"] == digest((folder / WEIGHTS).read_bytes())
    except (OSError, ValueError, LookupError, TypeError):
        return False


def _read_folders(paths: Sequence[str], *, flat: bool) -> tuple[dict[str, Folder], dict[str, str]]:
    """Return each readable folder, and the reason for each unreadable one, by path."""
    folders, unreadable = {}, {}
    for path in paths:
        try:
            folders[path] = _read_as_float32(path, flat=flat)
        except RefusedError as refusal:
            unreadable[path] = str(refusal)
    _require_any(folders, unreadable)
    return folders, unreadable


def _require_any(folders: Mapping[str, Folder], rejected: Mapping[str, str]) -> None:
    if not folders:
        raise InputError(f"No folder can be merged.{list_refusals(rejected)}")


def _read_base(path: str, *, flat: bool) -> Folder:
    try:
        return _read_as_float32(path, flat=flat)
    except RefusedError as refusal:
        raise InputError(f"--base {path} cannot be used: {refusal}.") from None


def _read_as_float32(path: str, *, flat: bool) -> Folder:
    folder = read_folder(Path(path))
    saved_modules = folder.config.get("modules_to_save") or []
    if not isinstance(saved_modules, list) or not all(isinstance(n, str) for n in saved_modules):
        raise RefusedError(f"modules_to_save in {CONFIG} is not a list of names")
    tensors = {
        key: tensor.float() if tensor.dtype in _CONVERTED_TO_FLOAT32 else tensor
        for key, tensor in folder.tensors.items()
    }
    folder = replace(folder, tensors=tensors)
    return _at_unit_scale(folder) if flat else folder  # the flat space knows nothing of scales


def _at_unit_scale(folder: Folder) -> Folder:
    """The same adapter, with each module's scale multiplied into its ``B``."""
    tensors = dict(folder.tensors)
    for a_key, b_key in factor_pairs(tensors).items():
        if tensors[b_key].dtype == torch.float32:  # admission refuses any other
            tensors[b_key] = tensors[b_key] * folder.scales[a_key]
    return replace(folder, tensors=tensors, scales=dict.fromkeys(folder.scales, 1.0))


def _choose_base_model(
    folders: Mapping[str, Folder], base_folder: Folder | None
) -> tuple[str | None, dict[str, str]]:
    """Name the base model: that of ``base_folder``, or else the commonest among ``folders``.

    Also returns the reason to refuse each folder that was made for another model. A folder that
    names no base model is accepted.
    """
    name_by_path = {
        path: folder.base_model for path, folder in folders.items() if folder.base_model
    }
    names = list(name_by_path.values())
    chosen = base_folder.base_model if base_folder else None
    all_names = {*names, chosen} if chosen else set(names)
    identities = {name: base_models.identity(name, all_names) for name in all_names}

    if chosen is None:
        if not names:
            return None, {}
        examples = " and ".join(map(quote, sorted(all_names)[:5]))
        commonest = majority((identities[name] for name in names), f"base models, {examples}")
        chosen = base_models.best_name([name for name in names if identities[name] == commonest])

    mismatched = {
        path: f"its base model is {quote(name)}, not {quote(chosen)}"
        for path, name in name_by_path.items()
        if identities[name] != identities[chosen]
    }
    return chosen, mismatched


def _commonest_module_names(folders: list[Folder]) -> tuple[str, ...]:
    """The module names that most folders use.

    A tie goes to the longer names, which are those of a multimodal checkpoint's own class.
    """
    votes = Counter(tuple(map(module_name, folder.scales)) for folder in folders)
    return max(votes, key=lambda names: (votes[names], len("".join(names))))


def _rename_modules(folder: Folder, modules: Sequence[str]) -> Folder:
    tensors = match_module_names(folder.tensors, modules)
    return replace(folder, tensors=tensors, scales=match_module_names(folder.scales, modules))


def _saved_module_medians(updates: list[dict[str, Tensor]], layout: Layout) -> dict[str, Tensor]:
    """The members' median of each tensor that is no LoRA factor, to stand in for a missing base.

    Such a tensor is a whole saved module, such as a classifier's head. Measured from zero, its size
    would swamp the factors, and clipping would shrink it. So the median is subtracted before the
    merge, and added back afterwards.
    """
    pairs = factor_pairs(layout.template)
    factor_keys = {*pairs, *pairs.values()}
    medians = {}
    for key, expected in layout.template.items():
        if key in factor_keys or expected.dtype != torch.float32:
            continue
        sent = [update[key] for update in updates if key in update]
        well_formed = [tensor for tensor in sent if _same_shape_and_dtype(tensor, expected)]
        medians[key] = (
            torch.stack(well_formed).nanmedian(dim=0).values.nan_to_num(nan=0, posinf=0, neginf=0)
        )
    return medians


def _add_offsets(
    tensors: dict[str, Tensor], offsets: dict[str, Tensor], *, sign: int
) -> dict[str, Tensor]:
    """Add ``sign`` times each offset. A misshapen tensor is left for admission to refuse."""
    shifted = dict(tensors)
    for key, offset in offsets.items():
        if key in tensors and _same_shape_and_dtype(tensors[key], offset):
            shifted[key] = tensors[key].add(offset, alpha=sign)
    return shifted


def _same_shape_and_dtype(first: Tensor, second: Tensor) -> bool:
    return first.shape == second.shape and first.dtype == second.dtype


def _merged_config(
    merged: dict[str, Tensor], base_model: str | None, folders: list[Folder]
) -> dict[str, Any]:
    """The result's PEFT config. Each carried key gets its commonest value among ``folders``."""
    carried = {}
    for key, default in _CARRIED_KEYS.items():
        # Sorting makes a tie independent of the folders' order.
        values = sorted((folder.config.get(key, default) for folder in folders), key=repr)
        carried[key] = max(values, key=values.count)

    tensor_paths = [f".{key.removeprefix(PREFIX)}" for key in folders[0].tensors]

    def has_tensors(module: str) -> bool:
        return any(f"{module}." in path for path in tensor_paths)

    saved_modules = [name for name in carried["modules_to_save"] or () if has_tensors(name)]
    carried["modules_to_save"] = saved_modules or None

    all_parameters = [folder.parameters for folder in folders]
    parameters = max(all_parameters, key=all_parameters.count)
    return plain_config(merged, 1.0, base_model, parameters, **carried)
