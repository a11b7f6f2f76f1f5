"""Take functions and objects out of a scenario's keys, since settings hold only plain values.

    keys, objects = take_objects({"defence.rule": my_rule, "rounds": 4})

A run then uses the objects, and its stored settings have their names.
"""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from fedrobust.aggregation.chain import RuleLike
from fedrobust.attacks.named import AttackLike
from fedrobust.data.reader import Source
from fedrobust.errors import InputError
from fedrobust.settings import validate, with_overrides
from fedrobust.simulation.scenario.settings import (
    Scenario,
    ScenarioLike,
    map_test_settings,
    scenario_keys,
    scenario_name,
)
from fedrobust.training.metrics import known_metric

RULE = "defence.rule"
FILTERS = "defence.filters"
ATTACK = "attack.name"
METHOD = "train.method"
METRIC = "evaluation.metric"


@dataclass(frozen=True)
class Objects:
    """What a scenario was given from Python, in place of names and paths."""

    rule: RuleLike = None
    filters: list[Any] = field(default_factory=list)
    attack: AttackLike = None
    metrics: dict[str, str] = field(default_factory=dict)
    """Each metric that is a function or an object, by the name that the settings have for it."""
    test_rows: dict[str, Source] = field(default_factory=dict)
    """The rows of each test set that has them in memory, by the set's name."""

    def metric(self, name: str) -> str:
        """The metric that ``name`` means in this scenario's settings."""
        return self.metrics.get(name) or known_metric(name)


def load_with_objects(
    source: ScenarioLike, overrides: Mapping[str, Any] | None
) -> tuple[Scenario, Objects]:
    """As ``load_scenario``, for a scenario whose values may be functions and objects."""
    keys, objects = take_objects(scenario_keys(source, overrides))
    return validate(Scenario, with_overrides({}, keys), scenario_name(source, overrides)), objects


def take_objects(dotted_keys: Mapping[str, Any]) -> tuple[dict[str, Any], Objects]:
    """Return the keys with plain values only, and the objects that they held."""
    keys = dict(dotted_keys)
    rule = None if isinstance(keys.get(RULE, ""), str) else keys.pop(RULE)
    attack = None if isinstance(keys.get(ATTACK, ""), str) else keys.pop(ATTACK)

    if not isinstance(keys.get(METHOD), str | None):
        raise InputError(
            f'{METHOD} takes a name, since each member builds its own. Write "module:Class".'
        )

    filters = keys.get(FILTERS)
    if callable(filters):
        filters = [filters]
    if isinstance(filters, list | tuple) and any(map(callable, filters)):
        del keys[FILTERS]
    else:
        filters = []
    objects = Objects(rule, list(filters), attack)

    given_metrics: dict[str, object] = {}

    def name_of(metric: Any) -> Any:
        if not callable(metric):
            return metric
        name = known_metric(metric)
        if given_metrics.setdefault(name, metric) != metric:
            raise InputError(f"Two metrics are called {name!r}. Define each under its own name.")
        objects.metrics[name] = name
        return str(name)

    def plain_value(test_name: str, key: str, value: Any) -> Any:
        if key == "metrics" and isinstance(value, list | tuple):
            return list(map(name_of, value))
        if key == "data" and not isinstance(value, str | os.PathLike | int | float | None):
            objects.test_rows[test_name] = value
            return None
        return value

    if METRIC in keys:
        keys[METRIC] = name_of(keys[METRIC])
    return map_test_settings(keys, plain_value), objects
