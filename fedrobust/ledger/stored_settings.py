"""Read a stored run's settings back, and fill in what an earlier release did not record.

A stored run resumes as it began, even where a default has changed since. So this is the one place
that knows the earlier defaults. If you change a default that decides a result, add it here.

A run's *identity* is the settings that may not change when it resumes. Its *plan* is the values
that it chose for keys which the user left out.

Earlier rules for reading rows are code, so they stay in ``data/``. A run records which rules it
used: see ``data.rows.RULES_VERSION``.
"""

from typing import Any, Final

from fedrobust.ledger.records import Start

READING = "data.reading"
REVIEW = "defence.review"
SHARE_UPDATES = "members.share_updates"
SCREEN = "defence.screen"
MAX_LENGTH = "model.max_length"
EPOCHS = "train.epochs"
TRANSPORT = "schedule.transport"
HIDE_UPDATES = "privacy.hide_updates"

UNRECORDED_NODE_READING: Final = 2
"""The rules by which a node read its rows, if its folder does not say."""

OMITTED_FROM_IDENTITY: dict[str, Any] = {
    "schedule.server_step": None,
    "defence.signatures": False,
    "train.objective": "auto",
    "train.method": None,
    "train.beta1": 0.9,
    EPOCHS: None,
    HIDE_UPDATES: False,
}
"""At these values, these keys are no part of a deployment's identity. Stored runs lack them, and a
peer that joins a stored gossip run must derive the same run id from the identity."""

PLANNED_DEFAULTS = {
    "rounds": 8,
    MAX_LENGTH: 512,
    "lora.top_layers": 4,
    "train.steps": 3,
    EPOCHS: None,
    "train.learning_rate": 1e-2,
    "train.beta1": 0.9,
    "defence.rule": "caf",
    "evaluation.every": 1,
}
"""The keys that a run's plan chooses if the user leaves them out.

New runs use the keys. Each value is the key's default in a stored run that has no plan.
"""


def removed_settings(group: int) -> dict[str, bool]:
    """Keys that only stored runs have, with the values that describe what a run does today.

    They stay in every identity, since a run's id is its hash.
    """
    return {"agent.advantages": group > 1, "agent.curriculum": False}


def without_removed_keys(agent: dict[str, Any]) -> dict[str, Any]:
    """An ``[agent]`` table without ``removed_settings``. They may not ask for what is gone."""
    removed = removed_settings(group=1 if agent.get("group", 1) == 1 else 2)
    for key, value in agent.items():
        if removed.get(f"agent.{key}", value) != value:
            raise ValueError(
                f"agent.{key} is gone, so delete it. An agent.group above 1 means GRPO, and "
                "agent.harder lists harder tasks."
            )
    return {key: value for key, value in agent.items() if f"agent.{key}" not in removed}


def stored_scenario(start: Start) -> dict[str, Any]:
    """Return a stored simulation's settings. If ``data.reading`` was not recorded, it was 1."""
    removed = removed_settings(group=1)
    agent = start.scenario.get("agent", {})
    return start.scenario | {
        "data": {"reading": 1} | start.scenario.get("data", {}),
        "agent": {key: value for key, value in agent.items() if f"agent.{key}" not in removed},
    }


def recorded_plan(start: Start) -> dict[str, Any]:
    """Return the values that a stored run chose. It keeps these, whatever a new run would pick."""
    stored = {key: start.identity[key] for key in PLANNED_DEFAULTS if key in start.identity}
    if start.planned is None:  # with no plan, a key at its default counts as left out
        return {key: value for key, value in stored.items() if value == PLANNED_DEFAULTS[key]}
    planned = set(start.planned)
    if stored.get(MAX_LENGTH) == PLANNED_DEFAULTS[MAX_LENGTH]:  # early plans left it at its default
        planned.add(MAX_LENGTH)
    return {key: value for key, value in stored.items() if key in planned}


def recorded_defaults(start: Start) -> dict[str, Any]:
    """Return a stored simulation's values of the keys whose defaults differ between releases."""
    stored = stored_scenario(start)
    return {
        READING: stored["data"]["reading"],
        REVIEW: stored["defence"].get("review", False),
        SCREEN: stored["defence"].get("screen", False),
        SHARE_UPDATES: stored["members"].get("share_updates", True),
        TRANSPORT: start.transport,
    }
