"""The server step: what multiplies a merged update. Every runtime decides it here.

Updates for different tasks are nearly orthogonal, so their mean takes each task only a fraction of
the way that its member went. The step makes up for that.
"""

from collections.abc import Sequence
from functools import partial

import numpy as np

from fedrobust.aggregation.chain import Chain
from fedrobust.aggregation.engine import ServerStep, fit
from fedrobust.aggregation.geometry import RELATED, median_cosines
from fedrobust.aggregation.origin import Origin
from fedrobust.aggregation.steps import Array, Updates
from fedrobust.errors import RefusedError
from fedrobust.ledger.history import History
from fedrobust.lora.state_dicts import decode, encode
from fedrobust.lora.truncation import balanced
from fedrobust.lora.vector import Vector

_APART = 0.1
"""An update whose median cosine is this far from the usual one has no say in the step."""


def server_step(rule: Chain, earlier: Sequence[float], beta1: float = 0.9) -> ServerStep:
    """The step for ``rule`` where none is set, after merges that took the ``earlier`` ones.

    A published rule runs as published, and a server optimiser has a rate of its own. Otherwise the
    first merge decides. Later updates are mostly noise, and say little about their tasks.
    """
    if rule.optimiser or not rule.last[1].takes_longer_steps:
        return 1.0
    return earlier[0] if earlier else partial(_measured, beta1=beta1)


def run_step(history: History, rule: Chain) -> ServerStep:
    """The step of a run, which keeps the one that it has recorded for this rule."""
    scenario = history.start.scenario
    schedule, merges = scenario.get("schedule", {}), [r for r in history.rounds if not r.kept]
    if schedule.get("server_step"):
        return float(schedule["server_step"])
    for record in merges:
        if record.rule == str(rule):
            return record.server_step
    # A longer step overshoots on stale updates. A stored run with no plan began with a step of 1.
    if schedule.get("mode") == "async" or history.start.planned is None:
        return 1.0
    beta1 = scenario.get("train", {}).get("beta1", 0.9)
    return server_step(rule, [record.server_step for record in merges], beta1)


def merge_step(history: History, rule: Chain) -> ServerStep:
    """What multiplies the next merge.

    After their first merge, peers' models differ, and a longer step from each would drive them
    apart. So they lengthen their updates before they send them, and merge those plainly.
    """
    return 1.0 if _peers_have_merged(history) else run_step(history, rule)


def lengthened(history: History, rule: Chain, trained: bytes) -> bytes:
    """What a peer sends, once it has ``trained`` its latest model."""
    step = run_step(history, rule) if _peers_have_merged(history) else 1.0
    if callable(step) or step == 1:
        return trained
    origin = Origin(decode(history.store.get(history.model)), history.start.scale, flat=rule.flat)
    try:
        moved = fit(origin.vector + step * origin.step_to(decode(trained)), like=origin.vector)
    except RefusedError:  # its training diverged, and the others will refuse it
        return trained
    products = {key: balanced(product) for key, product in moved.products.items()}
    return encode(origin.layout.export(Vector(moved.dense, products), origin.scale))


def _peers_have_merged(history: History) -> bool:
    return history.start.peer is not None and any(not record.kept for record in history.rounds)


def _measured(updates: Updates, beta1: float) -> float:
    """The step that these updates' cosines call for.

    The mean of ``n`` unit updates with cosine ``c`` has squared length ``(1 + (n - 1)c) / n``. The
    step is a power of its inverse, and is capped, since it also multiplies the noise. Members
    without AdamW's momentum have less noise, and so get a higher power and cap.
    """
    n = sum(len(updates.senders(place)) for place in range(updates.n))
    usual = max(0.0, _usual_cosine(updates.cosines, updates.f))
    power, longest = (0.5, 3.0) if beta1 else (0.75, 4.0)
    whole = min(longest, (n / (1 + (n - 1) * usual)) ** power)
    # It fades, so that no small push on the cosines makes a large change.
    share = float(np.clip(2 * (1 - usual / RELATED), 0, 1))
    return round(1 + share * (whole - 1), 1)


def _usual_cosine(cosines: Array, f: int) -> float:
    """The median of the median cosines, among all but up to ``f`` updates that stand apart."""
    medians = median_cosines(cosines)
    gaps = np.abs(medians - np.median(medians))
    apart = [place for place in np.argsort(-gaps)[:f] if gaps[place] > _APART]
    rest = np.delete(np.arange(len(cosines)), apart)
    return float(np.median(median_cosines(cosines[np.ix_(rest, rest)])))
