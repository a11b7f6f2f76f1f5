"""The server step: the factor that multiplies a merged update. Every runtime decides it here.

Updates for different tasks are nearly orthogonal, so their mean takes each task only a fraction of
the way that its member went. A step above 1 makes up for that.

Unless ``schedule.server_step`` sets it, the step is measured on the first merge's updates, and then
kept. So a ``ServerStep`` is either a number or the function that will measure it.
"""

from collections.abc import Sequence
from functools import partial

import numpy as np

from fedrobust.aggregation.chain import Chain
from fedrobust.aggregation.engine import ServerStep, truncate_like
from fedrobust.aggregation.geometry import RELATED_COSINE, median_cosines
from fedrobust.aggregation.origin import Origin
from fedrobust.aggregation.steps import Array, Updates
from fedrobust.errors import RefusedError
from fedrobust.ledger.history import History
from fedrobust.lora.state_dicts import decode, encode
from fedrobust.lora.truncation import balance_factors
from fedrobust.lora.vector import Vector

_OUTLIER_GAP = 0.1
"""An update whose median cosine is this far from the typical one has no say in the step."""


def server_step(rule: Chain, earlier: Sequence[float], beta1: float = 0.9) -> ServerStep:
    """The default step for ``rule``, given the steps of the ``earlier`` merges.

    The step is 1 for a published rule, which runs as published, and for a server optimiser, which
    has its own learning rate. Otherwise the first merge decides. Later updates are mostly noise,
    and say little about their tasks.

    ``beta1`` is the momentum of the members' AdamW.
    """
    _, last_step = rule.named_rule
    if rule.optimiser or not last_step.takes_longer_steps:
        return 1.0
    if earlier:
        return earlier[0]
    return partial(_measure_step, beta1=beta1)


def merge_step(history: History, rule: Chain) -> ServerStep:
    """The step for a run's next merge.

    After their first merge, gossip peers' models differ, and a long step from each would drive them
    apart. So a peer then applies the step to its update before sending it, and merges with 1.
    """
    if _is_peer_that_has_merged(history):
        return 1.0
    return _step_of_run(history, rule)


def lengthen_peer_update(history: History, rule: Chain, trained: bytes) -> bytes:
    """What a gossip peer sends: its ``trained`` adapter, with the run's step applied."""
    if not _is_peer_that_has_merged(history):
        return trained
    step = _step_of_run(history, rule)
    if callable(step) or step == 1:
        return trained
    origin = Origin(decode(history.store.get(history.model)), history.start.scale, flat=rule.flat)
    try:
        longer = truncate_like(
            origin.vector + step * origin.step_to(decode(trained)), like=origin.vector
        )
    except RefusedError:  # the training diverged, and the other peers will refuse the update
        return trained
    products = {key: balance_factors(product) for key, product in longer.products.items()}
    return encode(origin.layout.export(Vector(longer.dense, products), origin.scale))


def _step_of_run(history: History, rule: Chain) -> ServerStep:
    """The step that the settings give, or that the ledger has for ``rule``, or else the default."""
    scenario = history.start.scenario
    schedule = scenario.get("schedule", {})
    if schedule.get("server_step"):
        return float(schedule["server_step"])

    merges = [record for record in history.rounds if not record.kept]
    for record in merges:
        if record.rule == str(rule):
            return record.server_step

    if schedule.get("mode") == "async":  # a longer step overshoots on stale updates
        return 1.0
    if history.start.planned is None:  # a stored run with no plan began with a step of 1
        return 1.0
    beta1 = scenario.get("train", {}).get("beta1", 0.9)
    return server_step(rule, [record.server_step for record in merges], beta1)


def _is_peer_that_has_merged(history: History) -> bool:
    return history.start.peer is not None and any(not record.kept for record in history.rounds)


def _measure_step(updates: Updates, beta1: float) -> float:
    """Choose the step from the cosines between the updates.

    The mean of ``n`` unit updates with cosine ``c`` has squared length ``(1 + (n - 1)c) / n``. The
    step is a power of the inverse of that. It is capped, since it also multiplies the noise.
    """
    n = sum(len(updates.senders(index)) for index in range(updates.n))
    cosine = max(0.0, _typical_cosine(updates.cosines, updates.f))
    if beta1:
        power = 0.5
        max_step = 3.0
    else:  # members without AdamW's momentum have less noise
        power = 0.75
        max_step = 4.0
    full_step = min(max_step, (n / (1 + (n - 1) * cosine)) ** power)
    # The step fades to 1 as the cosine rises from half of RELATED to RELATED, where members share a
    # task. With no sharp threshold, a small push on the cosines cannot make a large change.
    strength = float(np.clip(2 * (1 - cosine / RELATED_COSINE), 0, 1))
    return round(1 + strength * (full_step - 1), 1)


def _typical_cosine(cosines: Array, f: int) -> float:
    """The median of each update's median cosine with the others, without up to ``f`` outliers."""
    medians = median_cosines(cosines)
    gaps = np.abs(medians - np.median(medians))
    outliers = [index for index in np.argsort(-gaps)[:f] if gaps[index] > _OUTLIER_GAP]
    inliers = np.delete(np.arange(len(cosines)), outliers)
    return float(np.median(median_cosines(cosines[np.ix_(inliers, inliers)])))
