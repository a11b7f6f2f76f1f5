"""The sections of ``summary.json``, each built from a run's records.

``History.summary`` puts them together, and ``summary_warnings.py`` adds the warnings.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from fedrobust.ledger.records import Evidence, Finish, MemberEntry, Round


def mean_weights(members: Iterable[MemberEntry], rounds: Sequence[Round]) -> dict[str, float]:
    """Return each member's weight, averaged over all merges."""
    weights = {member.name: 0.0 for member in members}
    for record in rounds:
        for name, weight in record.weights.items():
            weights[name] = weights.get(name, 0.0) + weight / len(rounds)
    return weights


def tolerated_attackers(rounds: Sequence[Round]) -> int | None:
    """Return the rule's ``f``, as it was before refused updates lowered it."""
    if not rounds:
        return None
    proven_faulty = sum(refusal.faulty for refusal in rounds[0].refusals)
    return max(rounds[0].f + proven_faulty, *(record.f for record in rounds))


def filter_names(rounds: Sequence[Round]) -> list[str]:
    """Return every filter that ran in any merge, in order of first use."""
    return list(dict.fromkeys(name for record in rounds for name in record.filters))


def organisations(
    weights: Mapping[str, float], rounds: Sequence[Round], finish: Finish | None
) -> dict[str, dict[str, Any]]:
    """Return the entry for each organisation. ``weights`` comes from ``mean_weights``.

    An entry's ``share`` is its weight as a multiple of an even weight, and ``reasons`` counts why
    it was given less. A finished run adds the organisation's results.
    """
    even_weights: defaultdict[str, float] = defaultdict(float)
    reason_counts: defaultdict[str, Counter[str]] = defaultdict(Counter)
    for record in rounds:
        if record.kept:
            continue
        refused = {refusal.member: f"refused: {refusal.reason}" for refusal in record.refusals}
        senders = {*record.updates, *refused}
        for name in senders:
            even_weights[name] += 1 / len(senders) / len(rounds)
        for name, reason in (refused | record.reasons | record.set_aside).items():
            reason_counts[name][reason] += 1

    entries = {}
    for name, weight in weights.items():
        entries[name] = {
            "weight": weight,
            "share": weight / even_weights[name] if even_weights[name] else None,
            "reasons": dict(reason_counts[name].most_common()),
            "metric": None,
        }
        if finish:
            entries[name] |= _final_results(name, finish)
    return entries


def _final_results(name: str, finish: Finish) -> dict[str, Any]:
    entry: dict[str, Any] = {}
    result = finish.organisations.get(name)
    if result:
        entry["metric"] = result.metric
        entry |= {model: scores.model_dump() for model, scores in result.scores.items()}
        entry["test_rows"] = result.rows
        if result.gain_margin is not None:
            entry["gain_margin"] = result.gain_margin
    if name in finish.privacy:
        entry["privacy"] = finish.privacy[name].model_dump()
    if result and result.personal:
        entry |= result.personal.model_dump(exclude={"model", "files"})
    return entry


def events(rounds: Sequence[Round]) -> dict[str, list[dict[str, Any]]]:
    """List what happened in the merges, by kind of event. Each entry names its round."""
    refusals: list[dict[str, Any]] = []
    kept: list[dict[str, Any]] = []
    set_aside: list[dict[str, Any]] = []
    reviews: list[dict[str, Any]] = []
    rollouts: list[dict[str, Any]] = []
    for record in rounds:
        number = record.number
        for refusal in record.refusals:
            refusals.append({"round": number, **refusal.model_dump()})
        if record.kept:
            kept.append({"round": number, "reason": record.kept})
        for name, reason in record.set_aside.items():
            set_aside.append({"round": number, "member": name, "reason": reason})
        if record.review:
            review = record.review.model_dump(exclude={"duties": {"__all__": {"envelope"}}})
            reviews.append({"round": number, **review})
        for name, tally in record.rollouts.items():
            rollouts.append({"round": number, "member": name, **tally.model_dump()})
    return {
        "refusals": refusals,
        "kept": kept,
        "set_aside": set_aside,
        "reviews": reviews,
        "rollouts": rollouts,
    }


def gossip(
    rounds: Sequence[Round], decision: Evidence | None, evicted: Iterable[str]
) -> dict[str, Any]:
    """Return the ``gossip`` section. Only a simulation has figures for peers and for traffic."""
    agreed = None
    if decision:
        agreed = {
            "model": decision.envelopes[0].payload,
            "view": decision.envelopes[0].sequence,
            "signed": sorted(vote.organisation for vote in decision.envelopes),
            "metrics": decision.metrics.model_dump() if decision.metrics else None,
        }
    steps = [record.swarm for record in rounds if record.swarm]
    latest_metrics = {}
    for step in steps:
        for name, merge in step.peers.items():
            latest_metrics[name] = merge.metrics.model_dump() if merge.metrics else None
    return {
        "agreed": agreed,
        "evicted": sorted(evicted),
        "peers": latest_metrics,
        "distance": [step.distance for step in steps],
        "bytes": steps[-1].sent if steps else None,
        "turned_away": steps[-1].turned_away if steps else {},
    }
