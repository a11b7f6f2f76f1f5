"""A run's identity: the settings and data that must stay the same for it to resume."""

import hashlib
import inspect
import json
import os
from collections.abc import Mapping
from importlib.metadata import entry_points
from pathlib import Path
from typing import Any

from fedrobust.aggregation.chain import Chain
from fedrobust.data.samples import fingerprint
from fedrobust.ledger.resuming import HASHED, PLANNED, READING, SHARES, hashed
from fedrobust.plug_ins import source_hash
from fedrobust.screening.allow_list import AllowList
from fedrobust.settings import dotted
from fedrobust.simulation.scenario.corpus import Corpus
from fedrobust.simulation.scenario.datasets import MemberDatasets
from fedrobust.simulation.scenario.settings import ORGANISATIONS, Scenario
from fedrobust.training.metrics import AUTO, METRICS, PREFERENCE
from fedrobust.training.objectives import objective_for
from fedrobust.training.revisions import folder_hash
from fedrobust.training.settings import Hardware

_FREE = ("schedule.runtime", "train.checkpointing", "members.cut_every", READING, SHARES)
_FREE_TOO = tuple(f"model.{key}" for key in Hardware.model_fields)


def identity(
    scenario: Scenario, corpus: Corpus, datasets: MemberDatasets, allowed: AllowList
) -> dict[str, Any]:
    """The settings that decide the result. Files count by their content, so they may move."""
    keys = dotted(scenario.model_dump(), Scenario)
    keys["data.train"] = HASHED + fingerprint(
        row for rows in datasets.rows.values() for row in rows
    )
    keys["data.test"] = HASHED + fingerprint(corpus.test)
    if corpus.tests:
        keys[ORGANISATIONS] = hashed(repr([(n, len(rows)) for n, rows in corpus.tests.items()]))
    keys |= {key: HASHED + origin.fingerprint for key, origin in corpus.origins.items()}
    if prompts := [row for rows in corpus.unanswered.values() for row in rows]:
        keys["data.unanswered"] = HASHED + fingerprint(prompts)
    if checked := [row for rows in datasets.validation.values() for row in rows]:
        keys["the validation rows"] = HASHED + fingerprint(checked)
    if keys["defence.allow"]:
        keys["defence.allow"] = hashed(allowed.model_dump_json())
    for key in ("model.name", "model.adapter"):
        if keys[key] and os.path.isdir(keys[key]):  # noqa: PTH112
            keys[key] = HASHED + folder_hash(Path(keys[key]))
    unused = () if scenario.privacy.epsilon else [key for key in keys if key.startswith("privacy.")]
    return {key: value for key, value in keys.items() if key not in (*_FREE, *_FREE_TOO, *unused)}


def files_behind(scenario: Scenario, corpus: Corpus) -> dict[str, list[str]]:
    """For each key of an identity that stands for a file's content, that file."""
    keys = dotted(scenario.model_dump(), Scenario)
    hashed_keys = ("data.train", "data.test", "data.unanswered", "defence.allow", "model.adapter")
    files = {key: [keys[key]] for key in hashed_keys if keys[key]}
    if "data.train" in files:
        files.setdefault("data.test", files["data.train"])
    return files | {key: origin.files for key, origin in corpus.origins.items()}


def code_hashes(rule: Chain, attack: object) -> dict[str, str]:
    """So that a user's rule or attack that is edited, and keeps its name, is not resumed."""
    steps: dict[str, list[object]] = {
        "the rule's code": [*dict(rule.mixers).values(), rule.last[1]],
        "the filters' code": [*rule.filters.values()],
        "the attack's code": [attack],
    }
    sources = {key: "".join(map(_own_code, things)) for key, things in steps.items()}
    return {key: hashed(source) for key, source in sources.items() if source}


def plug_in_hash(scenario: Scenario, rule: Chain, attack: object) -> str:
    """Of the source of every plug-in that a run names. Empty, if it names none."""
    steps = [*rule.mixers, rule.last, *filter(None, [rule.optimiser]), *rule.filters.items()]
    things = [*(step for _, step in steps), getattr(attack, "inner", attack)]
    things.append(objective_for(scenario.train.objective))
    if scenario.evaluation.metric not in (AUTO, PREFERENCE):
        things.append(METRICS.function(scenario.evaluation.metric)[1])
    own = (getattr(thing, "function", thing) for thing in things if thing is not None)
    foreign = (each for each in own if not each.__module__.startswith("fedrobust."))
    return "".join(map(source_hash, foreign))


def run_id(identity: Mapping[str, Any]) -> str:
    return hashlib.sha256(json.dumps(identity, sort_keys=True).encode()).hexdigest()[:32]


def defaults() -> dict[str, Any]:
    return dotted(Scenario().model_dump(), Scenario) | PLANNED


def _own_code(thing: object) -> str:
    """Its source and the plain values that it closes over. Nothing, for an installed one."""
    code = thing if inspect.isfunction(thing) else getattr(thing, "function", type(thing))
    package = getattr(code, "__module__", "").partition(".")[0]
    if package in ("fedrobust", "builtins") or package in _plug_ins():
        return ""
    try:
        source = inspect.getsource(code)
    except (OSError, TypeError):
        source = ""
    if not inspect.isfunction(code):
        return source
    closed = [cell.cell_contents for cell in code.__closure__ or ()]
    values = [*code.__code__.co_consts, *(code.__defaults__ or ()), *closed]
    plain = [value for value in values if isinstance(value, float | int | str)]
    return repr([source or code.__code__.co_code, code.__code__.co_names, plain])


def _plug_ins() -> set[str]:
    groups = ("fedrobust.rules", "fedrobust.filters", "fedrobust.attacks")
    return {each.module.partition(".")[0] for g in groups for each in entry_points(group=g)}
