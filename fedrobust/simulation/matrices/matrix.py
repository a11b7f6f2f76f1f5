"""A matrix file: a scenario, and the attacks, defences, seeds and other values to cross it with."""

import hashlib
import itertools
import json
import math
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import Field

from fedrobust.aggregation.chain import DEFAULT_RULE
from fedrobust.attacks.named import attack
from fedrobust.data.organisations import find_organisations
from fedrobust.errors import InputError, quote
from fedrobust.ledger.resuming import REVIEW
from fedrobust.settings import Settings, dotted, overridden, read_toml, validate
from fedrobust.simulation.scenario.identity import plug_in_hash
from fedrobust.simulation.scenario.settings import Scenario, ScenarioLike, anchored, load_scenario
from fedrobust.simulation.scenario.setup import checked_rule, with_members

MOST_CELLS = 10_000

_QUIET = {"evaluation.every": 0, "evaluation.samples": 0}
_CROSSED = {"seed": "seeds", "attack.name": "attacks", "defence.rule": "defences"}
_OF_REVIEW = ("defence.auditors", "defence.score_every", "defence.audit_every")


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
    usual_review: bool
    """Whether its review is the matrix's default, and not the file's choice."""
    code: str
    """A hash of the plug-ins that it names, so that one that is edited runs again."""

    @property
    def folder(self) -> str:
        """Readable, and the same wherever the cell stands in its matrix."""
        name = "--".join([self.attack, self.defence, *filter(None, [label(self.swept)])])
        mark = hashlib.sha256((name + self.code).encode()).hexdigest()[:6]
        return f"{re.sub(r'[^a-zA-Z0-9_+-]+', '-', name)[:80]}--{self.scenario.seed}-{mark}"


def label(swept: Mapping[str, Any]) -> str:
    pairs = sorted(swept.items())
    return ", ".join(f"{key}={json.dumps(value, ensure_ascii=False)}" for key, value in pairs)


def load_cells(source: ScenarioLike, overrides: Mapping[str, Any] | None = None) -> list[Cell]:
    """Every cell, checked, with those that can share a model's cache next to each other."""
    if source is None or isinstance(source, Mapping):
        keys, folder, name = anchored(source or {}, Path()), Path(), "The matrix"
    else:
        folder, name = Path(source).parent, os.fspath(source)
        keys = anchored(read_toml(Path(source)), folder)
    if isinstance(keys.get("scenario"), str):
        keys["scenario"] = os.fspath(folder / keys["scenario"])
    later = anchored(overrides or {}, Path())
    sweep = _take_sweep(keys, folder, name) | _take_sweep(later, Path(), name)
    keys |= later
    for key in sorted({*keys, *sweep} & _CROSSED.keys()):
        raise InputError(f"{name}: {key} is set for each cell. List it in {_CROSSED[key]} instead.")
    own = {key: keys.pop(key) for key in Axes.model_fields if key in keys}
    if "scenario" in own and isinstance(own["scenario"], str):
        file = Path(own["scenario"])
        load_scenario(file)  # so that its mistakes are reported under its own name
        keys = anchored(read_toml(file), file.parent) | keys
    axes = validate(Matrix, overridden({}, keys | own), name)

    attacks = _distinct("attacks", [attack(each)[0] for each in axes.attacks], name)
    seeds = _distinct("seeds", axes.seeds, name)
    if (
        count := math.prod(map(len, [attacks, axes.defences, seeds, *sweep.values()]))
    ) > MOST_CELLS:
        raise InputError(
            f"{name} has {count:,} runs. Shorten its lists, to at most {MOST_CELLS:,}."
        )
    cells: list[Cell] = []
    for values in itertools.product(*sweep.values()):
        swept = dict(zip(sweep, values, strict=True))
        shared = _QUIET | keys | {key: used for key, (_, used) in swept.items()}
        shared["schedule.runtime"] = "virtual"
        shown = {key: value for key, (value, _) in swept.items()}
        cells += _crossed(shared, shown, attacks, axes.defences, seeds, name)
    return cells


def _crossed(
    keys: Mapping[str, Any],
    swept: Mapping[str, Any],
    attacks: Sequence[str],
    defences: Sequence[str],
    seeds: Sequence[int],
    name: str,
) -> Iterator[Cell]:
    source = f"{name}, at {label(swept)}" if swept else name
    # Left to itself, review would be on for some rules and off for others.
    fair, keys = REVIEW not in keys, {REVIEW: any(map(keys.get, _OF_REVIEW)), **keys}
    usual = validate(Scenario, overridden({}, keys), source)
    if usual.data.organisations is not None:
        usual = with_members(
            usual, list(find_organisations(usual.data.organisations, usual.data.reading, []))
        )
    rules = [checked_rule(usual, each) for each in defences]
    _distinct("defences", list(map(str, rules)), name)
    for seed, attacker, rule in itertools.product(seeds, attacks, rules):
        chosen = {"seed": seed, "attack.name": attacker, "defence.rule": str(rule)}
        scenario = validate(Scenario, overridden({}, {**keys, **chosen}), source)
        code = plug_in_hash(scenario, rule, attack(attacker)[1])
        yield Cell(attacker, str(rule), scenario, swept, fair, code)


def _take_sweep(keys: dict[str, Any], folder: Path, source: str) -> dict[str, list[Any]]:
    """Takes it out of ``keys``. Each value is paired with itself as a run gets it, by full path."""
    inner = {k.removeprefix("sweep."): keys.pop(k) for k in [*keys] if k.startswith("sweep.")}
    if not isinstance(table := keys.pop("sweep", {}), Mapping):
        raise InputError(
            f"{source}: sweep is a table. Under [sweep], write members.alpha = [0.1, 1]"
        )
    sweep = {}
    for key, values in (dotted(table, Scenario) | inner).items():
        if not (isinstance(values, list | tuple) and values):
            raise InputError(f"{source}: sweep.{key} must be a list of one or more values.")
        own = _distinct(f"sweep.{key}", list(values), source)
        given = [os.fspath(value) if isinstance(value, os.PathLike) else value for value in own]
        sweep[key] = [(value, anchored({key: value}, folder).get(key, value)) for value in given]
    return sweep


def _distinct(key: str, values: list[Any], source: str) -> list[Any]:
    for index, value in enumerate(values):
        if value in values[:index]:
            raise InputError(f"{source}: {key} has {quote(value)} twice. Remove one.")
    return values
