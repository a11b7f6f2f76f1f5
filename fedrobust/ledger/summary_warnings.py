"""Warnings about a run's outcome, worked out from the other entries of ``summary.json``.

They tell the user when the defence was off, a review was left unsettled, honest members lost
weight or data, an agent got worse, or the run learned little.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from fedrobust.ledger.setbacks import describe_setback

NO_DEFENCE = (
    "f is 0, so the defence defends nothing: one hostile member can steer the model. By default "
    "it takes 4 members to allow for 1. With 3, set defence.f = 1."
)

_MIN_SAMPLE_TO_OUTVOTE = 3
_SHUT_OUT_SHARE = 0.5
"""A member counts as shut out below this fraction of an even weight."""
_MIN_GAIN = 0.05
"""A score must rise by this much to count as learning, unless it reaches ``_GOOD_SCORE``."""
_GOOD_SCORE = 0.9
_LEARNT_LOSS_RATIO = 0.5
"""A loss that falls to this fraction of its first value counts as learning too."""
_CHANCE_PREFERENCE_ACCURACY = 0.5
_MAX_NAMED = 10
"""The largest number of organisations that one kind of warning names."""

_Entries = Mapping[str, Mapping[str, Any]]
"""The summary's entries for some organisations, by name."""


def warnings(summary: Mapping[str, Any]) -> Iterator[str]:
    """Yield every warning that applies to a run's summary."""
    sampled = summary["scenario"].get("members", {}).get("sampled")
    if sampled and sampled < _MIN_SAMPLE_TO_OUTVOTE:
        yield f"A sample of {sampled} cannot outvote an attacker. That takes members.sampled = 3."
    elif summary["f"] == 0 and _has_sparse_graph(summary["scenario"]):
        yield "f is 0. A peer needs 3 neighbours to outvote an attacker, so check gossip.graph."
    elif summary["f"] == 0:
        yield NO_DEFENCE
    yield from _warn_of_unsettled_search(summary["reviews"])

    attackers = {member["name"] for member in summary["members"] if member["attacker"]}
    entries = summary["organisations"]
    honest = {name: entry for name, entry in entries.items() if name not in attackers}
    yield from _warn_of_shut_out_members(honest)
    yield from _warn_of_flagged_answers(honest)
    yield from _warn_of_spent_budgets(honest)
    yield from _warn_of_setback(summary["scenario"].get("agent", {}), summary["curve"])

    if not summary["finished"]:
        return
    if attackers:
        advice = "Check the attackers' weight, or raise rounds, train.steps or lora.top_layers."
    else:
        advice = "Raise rounds, train.steps or lora.top_layers (0 is all), or leave them out."
    scored = {name: entry for name, entry in honest.items() if "shared" in entry}
    if scored:
        yield from _warn_of_flat_scores(scored, advice)
    else:
        yield from _warn_of_flat_metrics(summary["initial"], summary["final"], advice)


def _has_sparse_graph(scenario: Mapping[str, Any]) -> bool:
    is_gossip = scenario["schedule"]["mode"] == "gossip"
    return is_gossip and scenario["gossip"]["graph"] not in ("auto", "complete")


def _warn_of_unsettled_search(reviews: Sequence[Mapping[str, Any]]) -> Iterator[str]:
    """Warn if the latest search for backdoors neither cleared the model nor held it back."""
    searches = [review for review in reviews if review["searched"] or review["inconclusive"]]
    if not searches:
        return
    latest = searches[-1]
    if latest["inconclusive"]:
        yield (
            f"Version {latest['round']} has not passed its search for backdoors, which got "
            "too few verdicts. Run `fedrobust audit` on it, and raise schedule.deadline."
        )
    if latest["upheld"] and not latest.get("held_back"):
        yield (
            f"Reviewers reproduced a backdoor in version {latest['round']}, and too few "
            "agreed for it to be held back. Run `fedrobust audit` on it."
        )


def _warn_of_shut_out_members(entries: _Entries) -> Iterator[str]:
    shut_out = [
        name
        for name, entry in entries.items()
        if entry["share"] is not None and entry["share"] < _SHUT_OUT_SHARE
    ]
    for name in shut_out[:_MAX_NAMED]:
        share = entries[name]["share"]
        usual_reason = next(iter(entries[name]["reasons"]), "the rule lowered its weight")
        yield f"{name} was shut out, with {share:.0%} of an even share. Mostly, {usual_reason}."
    if len(shut_out) > _MAX_NAMED:
        yield f"{len(shut_out) - _MAX_NAMED} more organisations were shut out."


def _warn_of_flagged_answers(entries: _Entries) -> Iterator[str]:
    names = [name for name, entry in entries.items() if entry.get("flagged")]
    for name in names[:_MAX_NAMED]:
        reason, count = max(entries[name]["flagged"].items(), key=lambda pair: pair[1])
        yield f"{name} left out {count} of the shared adapter's answers as it distilled: {reason}."


def _warn_of_spent_budgets(entries: _Entries) -> Iterator[str]:
    names = [name for name, entry in entries.items() if entry.get("privacy", {}).get("idle_turns")]
    for name in names[:_MAX_NAMED]:
        idle_turns = entries[name]["privacy"]["idle_turns"]
        yield f"{name}'s budget ran out, so its last {idle_turns} update(s) changed nothing."


def _warn_of_setback(agent: Mapping[str, Any], curve: Sequence[Mapping[str, Any]]) -> Iterator[str]:
    """Warn of the latest version that was a worse agent. A deployed member does so in its log."""
    if not agent.get("environments"):
        return
    success = {point["round"]: point["accuracy"] for point in curve}
    for version in sorted(success, reverse=True):
        if setback := describe_setback(success, version, agent["test_episodes"]):
            yield setback
            return


def _warn_of_flat_scores(entries: _Entries, advice: str) -> Iterator[str]:
    """Name the organisations on whose test rows the shared adapter barely beats the base model."""
    flat = [
        name
        for name, entry in entries.items()
        if _is_flat(entry["base"]["score"], entry["shared"]["score"])
    ]
    if not flat:
        return
    names = ", ".join(flat[:_MAX_NAMED])
    if len(flat) > _MAX_NAMED:
        names += " and others"
    yield (
        f"The run learned little for {names}: the shared adapter scores under {_MIN_GAIN} above "
        f"the base model. {advice}"
    )


def _warn_of_flat_metrics(
    before: Mapping[str, Any], after: Mapping[str, Any], advice: str
) -> Iterator[str]:
    """Judge a run that has no scores for single organisations by its overall metrics."""
    preference_accuracy = after.get("preference_accuracy")
    if preference_accuracy is not None:
        if preference_accuracy < _CHANCE_PREFERENCE_ACCURACY + _MIN_GAIN:
            yield (
                f"The run learned little: preference accuracy is {preference_accuracy:.2f}. "
                f"{advice}"
            )
        return
    if None in (before["accuracy"], after["accuracy"], before["loss"]):
        return
    loss_is_stuck = after["loss"] is None or after["loss"] > _LEARNT_LOSS_RATIO * before["loss"]
    if loss_is_stuck and _is_flat(before["accuracy"], after["accuracy"]):
        yield (
            f"The run learned little: exact match went from {before['accuracy']:.2f} to "
            f"{after['accuracy']:.2f}, and the loss did not halve. {advice} For long answers, set "
            "evaluation.metric, and read that instead."
        )


def _is_flat(before: float, after: float) -> bool:
    return after < min(_GOOD_SCORE, before + _MIN_GAIN)
