"""Read a matrix file, and list its cells.

A matrix file holds a scenario's keys, and the attacks, defences and seeds to cross them with. Its
``[sweep]`` table gives lists of values for any other keys.
"""

import hashlib
import itertools
import json
import math
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import Field

from fedrobust.aggregation.chain import DEFAULT_RULE
from fedrobust.attacks import named
from fedrobust.data.organisations import find_organisations
from fedrobust.errors import InputError, quote
from fedrobust.ledger.stored_settings import REVIEW
from fedrobust.settings import Settings, read_settings, to_dotted_keys, validate, with_overrides
from fedrobust.simulation.scenario.identity import plug_in_hash
from fedrobust.simulation.scenario.inputs import checked_rule, with_members
from fedrobust.simulation.scenario.settings import (
    Scenario,
    ScenarioLike,
    load_scenario,
    resolve_paths,
)

MAX_CELLS = 10_000

_CELL_DEFAULTS = {"evaluation.every": 0, "evaluation.samples": 0}
_AXIS_OF_KEY = {"seed": "seeds", "attack.name": "attacks", "defence.rule": "defences"}
"""The scenario keys that differ from cell to cell, and the matrix's list for each."""
_KEYS_THAT_NEED_REVIEW = ("defence.auditors", "defence.score_every", "defence.audit_every")


class Axes(Settings):
    """The ``attacks``, ``defences`` and ``seeds`` of a matrix."""

    scenario: str | None = None
    """A scenario file. Scenario keys in the matrix file override it."""
    attacks: list[str] = Field(min_length=1)
    """Attacks, with any options. Include `none` to see what each defence costs."""
    defences: list[str] = Field(["mean", DEFAULT_RULE], min_length=1)
    """Rules or chains."""
    seeds: list[int] = Field([0], min_length=1)
    """Each cell is run once for each."""
    sweep: dict[str, list[Any]] = Field(default_factory=dict)
    """Scenario keys, each with a list of values. Every combination is run."""


class Matrix(Axes, Scenario):
    """Every key that a matrix file may hold."""


@dataclass(frozen=True)
class Cell:
    """One run of a matrix."""

    attack: str
    defence: str
    scenario: Scenario
    swept: Mapping[str, Any]
    """This cell's value for each key of the sweep."""
    has_default_review: bool
    """Whether the matrix leaves ``defence.review`` unset."""
    code_hash: str
    """A hash of the plug-ins that the cell names, so that it runs again if one is edited."""

    @property
    def folder(self) -> str:
        """The name of its run folder: readable, and the same wherever it is in its matrix."""
        parts = [self.attack, self.defence]
        if self.swept:
            parts.append(sweep_label(self.swept))
        name = "--".join(parts)
        readable = re.sub(r"[^a-zA-Z0-9_+-]+", "-", name)[:80]
        short_hash = hashlib.sha256((name + self.code_hash).encode()).hexdigest()[:6]
        return f"{readable}--{self.scenario.seed}-{short_hash}"


class _SweptValue(NamedTuple):
    """One value of a swept key. The two forms differ only for a path."""

    as_written: Any
    resolved: Any
    """The value that a run gets, in which a path is absolute."""


def sweep_label(swept: Mapping[str, Any]) -> str:
    """Swept keys and their values as text, such as ``members.alpha=0.1, rounds=4``."""
    pairs = sorted(swept.items())
    return ", ".join(f"{key}={json.dumps(value, ensure_ascii=False)}" for key, value in pairs)


def load_cells(source: ScenarioLike, overrides: Mapping[str, Any] | None = None) -> list[Cell]:
    """Every cell, checked. Cells that can share a model's cache are next to each other."""
    if source is None or isinstance(source, Mapping):
        source_name = "The matrix"
        folder = Path()
        keys = resolve_paths(source or {}, folder)
    else:
        source_name = os.fspath(source)
        folder = Path(source).parent
        keys = resolve_paths(read_settings(Path(source), Scenario), folder)
    if isinstance(keys.get("scenario"), str):
        keys["scenario"] = os.fspath(folder / keys["scenario"])

    override_keys = resolve_paths(overrides or {}, Path())
    sweep = _pop_sweep(keys, folder, source_name) | _pop_sweep(override_keys, Path(), source_name)
    keys |= override_keys
    misplaced = {*keys, *sweep} & _AXIS_OF_KEY.keys()
    if misplaced:
        key = min(misplaced)
        raise InputError(
            f"{source_name}: {key} is set for each cell. List it in {_AXIS_OF_KEY[key]} instead."
        )

    # From here on, ``keys`` holds only a scenario's keys.
    axis_keys = {key: keys.pop(key) for key in Axes.model_fields if key in keys}
    if isinstance(axis_keys.get("scenario"), str):
        keys = _read_scenario_file(Path(axis_keys["scenario"])) | keys
    axes = validate(Matrix, with_overrides({}, keys | axis_keys), source_name)

    attacks = [named.attack(attack)[0] for attack in axes.attacks]  # their full names
    _require_distinct("attacks", attacks, source_name)
    _require_distinct("seeds", axes.seeds, source_name)
    combinations = math.prod(len(values) for values in sweep.values())
    count = len(attacks) * len(axes.defences) * len(axes.seeds) * combinations
    if count > MAX_CELLS:
        raise InputError(
            f"{source_name} has {count:,} runs. Shorten its lists, to at most {MAX_CELLS:,}."
        )

    cells: list[Cell] = []
    for combination in itertools.product(*sweep.values()):
        swept = dict(zip(sweep, combination, strict=True))
        cells += _cells_at(swept, keys, attacks, axes, source_name)
    return cells


def _read_scenario_file(path: Path) -> dict[str, Any]:
    load_scenario(path)  # so that its mistakes are reported under its own name
    return resolve_paths(read_settings(path, Scenario), path.parent)


def _cells_at(
    swept: Mapping[str, _SweptValue],
    scenario_keys: dict[str, Any],
    attacks: Sequence[str],
    axes: Axes,
    source_name: str,
) -> Iterator[Cell]:
    """The cells of one combination of swept values: every seed, attack and defence."""
    as_written = {key: value.as_written for key, value in swept.items()}
    resolved = {key: value.resolved for key, value in swept.items()}
    keys = _CELL_DEFAULTS | scenario_keys | resolved | {"schedule.runtime": "virtual"}
    place = f"{source_name}, at {sweep_label(as_written)}" if swept else source_name

    # A single run has review on for some rules and off for others. Cells must all be alike.
    has_default_review = REVIEW not in keys
    if has_default_review:
        keys[REVIEW] = any(keys.get(key) for key in _KEYS_THAT_NEED_REVIEW)

    common = validate(Scenario, with_overrides({}, keys), place)
    if common.data.organisations is not None:
        organisations = find_organisations(common.data.organisations, common.data.reading, notes=[])
        common = with_members(common, list(organisations))
    rules = [checked_rule(common, defence) for defence in axes.defences]
    _require_distinct("defences", [str(rule) for rule in rules], source_name)

    for seed, attack_name, rule in itertools.product(axes.seeds, attacks, rules):
        cell_keys = keys | {"seed": seed, "attack.name": attack_name, "defence.rule": str(rule)}
        scenario = validate(Scenario, with_overrides({}, cell_keys), place)
        _, attack = named.attack(attack_name)
        code_hash = plug_in_hash(scenario, rule, attack)
        yield Cell(attack_name, str(rule), scenario, as_written, has_default_review, code_hash)


def _pop_sweep(
    keys: dict[str, Any], folder: Path, source_name: str
) -> dict[str, list[_SweptValue]]:
    """Remove the sweep from ``keys``, and return it. Its paths are relative to ``folder``.

    A sweep is written as the table ``sweep``, or as keys that begin with ``sweep.``, or both.
    """
    prefixed = {
        key.removeprefix("sweep."): keys.pop(key) for key in list(keys) if key.startswith("sweep.")
    }
    table = keys.pop("sweep", {})
    if not isinstance(table, Mapping):
        raise InputError(
            f"{source_name}: sweep is a table. Under [sweep], write members.alpha = [0.1, 1]"
        )
    sweep = {}
    for key, values in (to_dotted_keys(table, Scenario) | prefixed).items():
        if not isinstance(values, list | tuple) or not values:
            raise InputError(f"{source_name}: sweep.{key} must be a list of one or more values.")
        _require_distinct(f"sweep.{key}", values, source_name)
        sweep[key] = [_swept_value(key, value, folder) for value in values]
    return sweep


def _swept_value(key: str, value: Any, folder: Path) -> _SweptValue:
    if isinstance(value, os.PathLike):
        value = os.fspath(value)
    return _SweptValue(value, resolve_paths({key: value}, folder).get(key, value))


def _require_distinct(key: str, values: Sequence[Any], source_name: str) -> None:
    for index, value in enumerate(values):
        if value in values[:index]:
            raise InputError(f"{source_name}: {key} has {quote(value)} twice. Remove one.")
