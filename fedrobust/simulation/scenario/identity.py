"""A run's identity: the settings, data and code that must stay the same for the run to resume.

An identity maps dotted keys to values. Files and users' own code count by their hashes.
"""

import hashlib
import json
import os
from collections.abc import Iterable, Mapping, Sequence
from importlib.metadata import entry_points
from pathlib import Path
from typing import Any

from fedrobust.aggregation.chain import Chain
from fedrobust.code_hashes import code_hash, defining_module
from fedrobust.data.samples import Sample, fingerprint
from fedrobust.ledger.resuming import HASH_PREFIX, hashed
from fedrobust.ledger.stored_settings import (
    EPOCHS,
    HIDE_UPDATES,
    PLANNED_DEFAULTS,
    READING,
    SHARE_UPDATES,
    removed_settings,
)
from fedrobust.member.methods import method_for
from fedrobust.screening.allow_list import AllowList
from fedrobust.settings import to_dotted_keys
from fedrobust.simulation.scenario.corpus import Corpus
from fedrobust.simulation.scenario.datasets import MemberDatasets
from fedrobust.simulation.scenario.named_tests import NamedTest
from fedrobust.simulation.scenario.objects import Objects
from fedrobust.simulation.scenario.settings import ORGANISATIONS, TESTS, Scenario
from fedrobust.training.metrics import AUTO, PREFERENCE_ACCURACY, metric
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
_PLUG_IN_GROUPS = ("fedrobust.rules", "fedrobust.filters", "fedrobust.attacks", "fedrobust.methods")

CODE_KEYS = ("your rule", "your filters", "your attack", "your method")
"""The keys of an identity that hold hashes of the user's own code."""
_TEXT_HASH_KEYS = ("the rule's code", "the filters' code", "the attack's code")
"""A stored run may have these instead. They hashed the code's text, which nothing now does."""


def run_identity(
    scenario: Scenario, corpus: Corpus, datasets: MemberDatasets, allowed: AllowList
) -> dict[str, Any]:
    """The settings that decide a run's result. Files count by their content, so they may move."""
    identity = to_dotted_keys(scenario.model_dump(), Scenario)
    identity |= removed_settings(scenario.agent.group)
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

    ignored = {*_KEYS_THAT_MAY_CHANGE, TESTS}  # for those, see ``test_hashes``
    if not scenario.privacy.epsilon:
        ignored.update(key for key in identity if key.startswith("privacy."))
    if scenario.privacy.hide_updates:
        ignored.discard(HIDE_UPDATES)
    else:
        ignored.add(HIDE_UPDATES)
    return {key: value for key, value in identity.items() if key not in ignored}


def code_hashes(scenario: Scenario, rule: Chain, attack: object) -> dict[str, str]:
    """More keys for an identity: the hashes of the user's own rule, filters, attack and method.

    They stop a run from resuming with code that was edited and kept its name.
    """
    installed = _installed_plug_ins()
    hashes = {}
    groups = (_steps_of(rule), rule.filters.values(), [attack], _methods_of(scenario))
    for key, components in zip(CODE_KEYS, groups, strict=True):
        own = [code for code in _plug_ins_among(components) if _package_of(code) not in installed]
        if own:
            hashes[key] = hashed("".join(map(code_hash, own)))
    return hashes


def test_hashes(tests: Mapping[str, NamedTest]) -> dict[str, Any]:
    """One more key for the identity of a run that has named test sets: their rows and metrics."""
    summaries = {
        name: f"{', '.join(test.metrics)} on {fingerprint(test.rows)[:12]}, {test.max_tokens}"
        for name, test in tests.items()
    }
    return {TESTS: summaries} if summaries else {}


def identity_to_resume(identity: Mapping[str, Any], stored: Mapping[str, Any]) -> dict[str, Any]:
    """``identity``, with those keys of the ``stored`` one that cannot be checked."""
    return {**identity, **{key: stored[key] for key in _TEXT_HASH_KEYS if key in stored}}


def run_id(identity: Mapping[str, Any]) -> str:
    """The name of the run in its ledger, and in everything that its members sign.

    It also seeds the coordinator's draws, so ``train.epochs`` counts only if it is a number. Among
    members of like size, a run then gives the same result whether or not they size their steps.
    Nor do test sets and hashes of code count, which must not change what is trained.
    """
    ignored = {TESTS, *CODE_KEYS}
    if identity.get(EPOCHS) in (None, "auto"):
        ignored.add(EPOCHS)
    identity = {key: value for key, value in identity.items() if key not in ignored}
    return hashlib.sha256(json.dumps(identity, sort_keys=True).encode()).hexdigest()[:32]


def default_settings() -> dict[str, Any]:
    """The value that each key is taken to have in a stored run whose identity lacks the key."""
    defaults = to_dotted_keys(Scenario().model_dump(), Scenario)
    return defaults | PLANNED_DEFAULTS | removed_settings(group=1)


def hashed_files(scenario: Scenario, corpus: Corpus) -> dict[str, list[str]]:
    """The files behind each key of an identity that is a hash, so that an error can name them."""
    settings = to_dotted_keys(scenario.model_dump(), Scenario)
    files = {key: [settings[key]] for key in _FILE_KEYS if settings[key]}
    if "data.train" in files:  # without a test file, the test rows come from the training file
        files.setdefault("data.test", files["data.train"])
    return files | {key: origin.files for key, origin in corpus.origins.items()}


def plug_in_hash(scenario: Scenario, rule: Chain, attack: object, objects: Objects) -> str:
    """A hash of the code of every plug-in that a run uses. Empty, if it uses none."""
    components = [*_steps_of(rule), *rule.filters.values(), attack, *_methods_of(scenario)]
    components.append(objective_for(scenario.train.objective))
    metric_names = [scenario.evaluation.metric]
    for test in scenario.evaluation.tests.values():
        metric_names += test.metrics
    for name in metric_names:
        if name not in (AUTO, PREFERENCE_ACCURACY):
            components.append(metric(objects.metric(name)))
    return "".join(map(code_hash, _plug_ins_among(components)))


def _all_rows(rows_by_member: Mapping[str, Sequence[Sample]]) -> list[Sample]:
    return [row for rows in rows_by_member.values() for row in rows]


def _steps_of(rule: Chain) -> list[object]:
    named_steps: list[tuple[str, object]] = [*rule.mixers, rule.named_rule]
    if rule.optimiser:
        named_steps.append(rule.optimiser)
    return [step for _, step in named_steps]


def _methods_of(scenario: Scenario) -> list[object]:
    return [method_for(scenario.train.method)] if scenario.train.method else []


def _plug_ins_among(components: Iterable[object]) -> list[object]:
    """The components that are not fedrobust's own, each taken out of any wrapper that is."""
    plug_ins = []
    for component in components:
        for wrapped in ("inner", "function"):
            if _package_of(component) == "fedrobust":
                component = getattr(component, wrapped, component)
        if component is not None and _package_of(component) != "fedrobust":
            plug_ins.append(component)
    return plug_ins


def _package_of(component: object) -> str:
    return defining_module(component).partition(".")[0]


def _installed_plug_ins() -> set[str]:
    """The top-level packages that register rules, filters, attacks or methods."""
    installed = entry_points()  # which reads every package's metadata
    return {
        entry.module.partition(".")[0]
        for group in _PLUG_IN_GROUPS
        for entry in installed.select(group=group)
    }
