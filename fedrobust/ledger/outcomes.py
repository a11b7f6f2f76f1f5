"""A summary's entries for each organisation, and its warnings."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from fedrobust.ledger.records import Finish, Round

NO_DEFENCE = (
    "f is 0, so the defence defends nothing: one hostile member can steer the model. By default "
    "it takes 4 members to allow for 1. With 3, set defence.f = 1."
)

_SHUT_OUT = 0.5
"""Of an even share."""
_LITTLE_GAIN, _LEARNT, _LITTLE_FALL = 0.05, 0.9, 0.5
_CHANCE = 0.5
_MOST_NAMED = 10


def organisations(
    weights: Mapping[str, float], rounds: Sequence[Round], finish: Finish | None
) -> dict[str, dict[str, Any]]:
    """``summary.json``'s entry for each organisation. ``weights`` are their means."""
    even, reasons = defaultdict[str, float](float), defaultdict[str, Counter[str]](Counter)
    for record in (each for each in rounds if not each.kept):
        refused = {each.member: f"refused: {each.reason}" for each in record.refusals}
        for name in (heard := {*record.updates, *refused}):
            even[name] += 1 / len(heard) / len(rounds)
        for name, reason in (refused | record.reasons | record.set_aside).items():
            reasons[name][reason] += 1
    entries = {}
    for name, weight in weights.items():
        result = finish.organisations.get(name) if finish else None
        entries[name] = {
            "weight": weight,
            "share": weight / even[name] if even[name] else None,
            "reasons": dict(reasons[name].most_common()),
            "metric": result and result.metric,
        }
        if result:
            entries[name] |= {kind: own.model_dump() for kind, own in result.scores.items()}
            entries[name]["test_rows"] = result.rows
        if result and result.gain_margin is not None:
            entries[name]["gain_margin"] = result.gain_margin
        if finish and name in finish.privacy:
            entries[name]["privacy"] = finish.privacy[name].model_dump()
        if result and result.personal:
            entries[name] |= result.personal.model_dump(exclude={"model", "files"})
    return entries


def warnings(summary: Mapping[str, Any]) -> Iterator[str]:
    if summary["f"] == 0:
        yield NO_DEFENCE
    searches = [each for each in summary["reviews"] if each["searched"] or each["inconclusive"]]
    if searches and searches[-1]["inconclusive"]:
        yield (
            f"Version {searches[-1]['round']} has not passed its search for backdoors, which got "
            "too few verdicts. Run `fedrobust audit` on it, and raise schedule.deadline."
        )
    if searches and searches[-1]["upheld"] and not searches[-1].get("held_back"):
        yield (
            f"Reviewers reproduced a backdoor in version {searches[-1]['round']}, and too few "
            "agreed for it to be held back. Run `fedrobust audit` on it."
        )
    attackers = {each["name"] for each in summary["members"] if each["attacker"]}
    honest = {n: own for n, own in summary["organisations"].items() if n not in attackers}
    out = [n for n, own in honest.items() if own["share"] is not None and own["share"] < _SHUT_OUT]
    for name in out[:_MOST_NAMED]:
        reason = next(iter(honest[name]["reasons"]), "the rule lowered its weight")
        share = honest[name]["share"]
        yield f"{name} was shut out, with {share:.0%} of an even share. Mostly, {reason}."
    if out[_MOST_NAMED:]:
        yield f"{len(out) - _MOST_NAMED} more organisations were shut out."
    for name in [name for name, own in honest.items() if own.get("flagged")][:_MOST_NAMED]:
        reason, count = max(honest[name]["flagged"].items(), key=lambda pair: pair[1])
        yield f"{name} left out {count} of the shared adapter's answers as it distilled: {reason}."
    idle = {name: entry.get("privacy", {}).get("idle_turns") for name, entry in honest.items()}
    for name in [name for name in idle if idle[name]][:_MOST_NAMED]:
        yield f"{name}'s budget ran out, so its last {idle[name]} update(s) changed nothing."
    if summary["finished"]:
        yield from _little_learnt(summary, {n: own for n, own in honest.items() if "shared" in own})


def _little_learnt(summary: Mapping[str, Any], scored: Mapping[str, Any]) -> Iterator[str]:
    fix = "Check the attackers' weight, or raise rounds, train.steps or lora.top_layers."
    if not any(each["attacker"] for each in summary["members"]):
        fix = "Raise rounds, train.steps or lora.top_layers (0 is all), or leave them out."
    if scored:
        flat = [n for n, own in scored.items() if _is_flat(own["base"], own["shared"], "score")]
        if flat:
            names = ", ".join(flat[:_MOST_NAMED]) + " and others" * bool(flat[_MOST_NAMED:])
            gain = f"the shared adapter scores under {_LITTLE_GAIN} above the base model"
            yield f"The run learned little for {names}: {gain}. {fix}"
        return
    before, after = summary["initial"], summary["final"]
    if (agreed := after.get("preference_accuracy")) is not None:
        if agreed < _CHANCE + _LITTLE_GAIN:
            yield f"The run learned little: preference accuracy is {agreed:.2f}. {fix}"
        return
    if None in (before["accuracy"], after["accuracy"], before["loss"]):
        return
    stuck = after["loss"] is None or after["loss"] > _LITTLE_FALL * before["loss"]
    if stuck and _is_flat(before, after, "accuracy"):
        yield (
            f"The run learned little: exact match went from {before['accuracy']:.2f} to "
            f"{after['accuracy']:.2f}, and the loss did not halve. {fix} For long answers, set "
            "evaluation.metric, and read that instead."
        )


def _is_flat(before: Mapping[str, float], after: Mapping[str, float], key: str) -> bool:
    return after[key] < min(_LEARNT, before[key] + _LITTLE_GAIN)
