"""A run's identity: the settings, data and code that must stay the same for the run to resume.

An identity maps dotted keys to values. Files and users' own code count by their hashes.
"""

import hashlib
import inspect
import json
import os
from collections.abc import Iterable, Mapping, Sequence
from importlib.metadata import entry_points
from pathlib import Path
from typing import Any

from fedrobust.aggregation.chain import Chain
from fedrobust.data.samples import Sample, fingerprint
from fedrobust.ledger.resuming import HASH_PREFIX, hashed
from fedrobust.ledger.stored_settings import EPOCHS, PLANNED_DEFAULTS, READING, SHARE_UPDATES
from fedrobust.plug_ins import source_hash
from fedrobust.screening.allow_list import AllowList
from fedrobust.settings import to_dotted_keys
from fedrobust.simulation.scenario.corpus import Corpus
from fedrobust.simulation.scenario.datasets import MemberDatasets
from fedrobust.simulation.scenario.settings import ORGANISATIONS, Scenario
from fedrobust.training.metrics import AUTO, METRICS, PREFERENCE_ACCURACY
from fedrobust.training.objectives import objective_for
from fedrobust.training.revisions import folder_hash
from fedrobust.training.settings import Hardware

_KEYS_THAT_MAY_CHANGE = (
    "tracking",
    "schedule.runtime",
    "train.checkpointing",
    "members.cut_every",
    READING,
    SHARE_UPDATES,
    *(f"model.{key}" for key in Hardware.model_fields),
)
_FILE_KEYS = ("data.train", "data.test", "data.unanswered", "defence.allow", "model.adapter")
_PLUG_IN_GROUPS = ("fedrobust.rules", "fedrobust.filters", "fedrobust.attacks")


def run_identity(
    scenario: Scenario, corpus: Corpus, datasets: MemberDatasets, allowed: AllowList
) -> dict[str, Any]:
    """The settings that decide a run's result. Files count by their content, so they may move."""
    identity = to_dotted_keys(scenario.model_dump(), Scenario)
    identity["data.train"] = HASH_PREFIX + fingerprint(_all_rows(datasets.rows))
    identity["data.test"] = HASH_PREFIX + fingerprint(corpus.test)
    if corpus.tests:
        test_sizes = [(name, len(rows)) for name, rows in corpus.tests.items()]
        identity[ORGANISATIONS] = hashed(repr(test_sizes))
    for key, origin in corpus.origins.items():
        identity[key] = HASH_PREFIX + origin.fingerprint
    traffic = _all_rows(corpus.unanswered)
    if traffic:
        identity["data.unanswered"] = HASH_PREFIX + fingerprint(traffic)
    validation = _all_rows(datasets.validation)
    if validation:
        identity["the validation rows"] = HASH_PREFIX + fingerprint(validation)
    if identity["defence.allow"]:
        identity["defence.allow"] = hashed(allowed.model_dump_json())
    for key in ("model.name", "model.adapter"):
        if identity[key] and os.path.isdir(identity[key]):  # noqa: PTH112
            identity[key] = HASH_PREFIX + folder_hash(Path(identity[key]))

    ignored = set(_KEYS_THAT_MAY_CHANGE)
    if not scenario.privacy.epsilon:
        ignored.update(key for key in identity if key.startswith("privacy."))
    return {key: value for key, value in identity.items() if key not in ignored}


def code_hashes(rule: Chain, attack: object) -> dict[str, str]:
    """More keys for an identity: the hashes of the user's own rule, filters and attack.

    They stop a run from resuming with code that was edited and kept its name.
    """
    _, last_rule = rule.named_rule
    sources = {
        "the rule's code": _user_code([*dict(rule.mixers).values(), last_rule]),
        "the filters' code": _user_code(rule.filters.values()),
        "the attack's code": _user_code([attack]),
    }
    return {key: hashed(source) for key, source in sources.items() if source}


def run_id(identity: Mapping[str, Any]) -> str:
    """The name of the run in its ledger, and in everything that its members sign.

    It also seeds the coordinator's draws, so ``train.epochs`` counts only if it is a number. Among
    members of like size, a run then gives the same result whether or not they size their steps.
    """
    if identity.get(EPOCHS) in (None, "auto"):
        identity = {key: value for key, value in identity.items() if key != EPOCHS}
    return hashlib.sha256(json.dumps(identity, sort_keys=True).encode()).hexdigest()[:32]


def default_settings() -> dict[str, Any]:
    """The value that each key is taken to have in a stored run whose identity lacks the key."""
    return to_dotted_keys(Scenario().model_dump(), Scenario) | PLANNED_DEFAULTS


def hashed_files(scenario: Scenario, corpus: Corpus) -> dict[str, list[str]]:
    """The files behind each key of an identity that is a hash, so that an error can name them."""
    settings = to_dotted_keys(scenario.model_dump(), Scenario)
    files = {key: [settings[key]] for key in _FILE_KEYS if settings[key]}
    if "data.train" in files:  # without a test file, the test rows come from the training file
        files.setdefault("data.test", files["data.train"])
    return files | {key: origin.files for key, origin in corpus.origins.items()}


def plug_in_hash(scenario: Scenario, rule: Chain, attack: object) -> str:
    """A hash of the source of every plug-in that a run names. Empty, if it names none."""
    named_steps: list[tuple[str, object]] = [*rule.mixers, rule.named_rule]
    if rule.optimiser:
        named_steps.append(rule.optimiser)
    named_steps += rule.filters.items()

    components = [step for _, step in named_steps]
    components.append(getattr(attack, "inner", attack))
    components.append(objective_for(scenario.train.objective))
    if scenario.evaluation.metric not in (AUTO, PREFERENCE_ACCURACY):
        _, metric = METRICS.resolve_callable(scenario.evaluation.metric)
        components.append(metric)

    hashes = []
    for component in components:
        if component is not None:
            code = getattr(component, "function", component)
            if not code.__module__.startswith("fedrobust."):
                hashes.append(source_hash(code))
    return "".join(hashes)


def _all_rows(rows_by_member: Mapping[str, Sequence[Sample]]) -> list[Sample]:
    return [row for rows in rows_by_member.values() for row in rows]


def _user_code(components: Iterable[object]) -> str:
    return "".join(map(_describe_code, components))


def _describe_code(component: object) -> str:
    """The source of a user's function or class, with the plain values that a function holds.

    Empty for code that comes from fedrobust or from an installed plug-in.
    """
    code: Any = component
    if not inspect.isfunction(component):
        code = getattr(component, "function", type(component))
    package = getattr(code, "__module__", "").partition(".")[0]
    if package in ("fedrobust", "builtins") or package in _installed_plug_ins():
        return ""
    try:
        source = inspect.getsource(code)
    except (OSError, TypeError):
        source = ""
    if not inspect.isfunction(code):
        return source

    closed_over = [cell.cell_contents for cell in code.__closure__ or ()]
    values = [*code.__code__.co_consts, *(code.__defaults__ or ()), *closed_over]
    plain_values = [value for value in values if isinstance(value, float | int | str)]
    return repr([source or code.__code__.co_code, code.__code__.co_names, plain_values])


def _installed_plug_ins() -> set[str]:
    """The top-level packages that register rules, filters or attacks."""
    return {
        entry.module.partition(".")[0]
        for group in _PLUG_IN_GROUPS
        for entry in entry_points(group=group)
    }
