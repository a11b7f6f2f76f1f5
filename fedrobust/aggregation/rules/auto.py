"""The default rule: filter outliers only among members who share a task."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from fedrobust import seeds
from fedrobust.aggregation.rules.caf import CAF
from fedrobust.aggregation.rules.even import Even
from fedrobust.aggregation.similarity import RELATED, SHARED_TASK, median_cosines
from fedrobust.aggregation.spaces.flat import Array
from fedrobust.aggregation.steps import Rule
from fedrobust.aggregation.updates import Updates


class Auto(Rule):
    """Run ``caf`` among members who share a task, and give the others their ``even`` share.

    Needs ``n ≥ 2f + 1``. Members share a task if, in the first merge, the usual update is much
    like the others, and at most ``f`` are unrelated to them. To point against them is to be
    related. That is decided once: later on, attackers could make honest updates alike by giving
    them the same damage to repair. A member that was unrelated is left out of ``caf`` for as long
    as it stays so.
    """

    def comparable(
        self, cosines: Array, ids: Sequence[str], f: int, state: dict[str, Tensor]
    ) -> Array:
        likeness = np.abs(median_cosines(cosines))
        related = likeness >= RELATED
        keys = np.array([seeds.derive(name) for name in ids])  # state holds only tensors
        if "shared" not in state:
            shared = bool(np.median(likeness) >= SHARED_TASK and related.sum() >= len(ids) - f)
            state.update(shared=torch.tensor(shared), unrelated=torch.tensor(keys))
        unrelated = np.setdiff1d(state["unrelated"].numpy(), keys[related])
        state["unrelated"] = torch.from_numpy(unrelated)
        return ~np.isin(keys, unrelated) & bool(state["shared"])

    def __call__(self, updates: Updates) -> Array:
        n = updates.n
        compared = self.comparable(updates.cosines, updates.ids, updates.f, updates.state)
        if not compared.any():
            return Even()(updates)
        weights = np.zeros(n) if compared.all() else np.minimum(Even()(updates), 1 / n) * ~compared
        group = replace(updates.mixed(np.eye(n)[compared]), f=updates.f * int(compared.sum()) // n)
        weights[compared] = CAF()(group) * (1 - weights.sum())
        updates.explain(compared, "it lies far from the updates of others who share its task")
        return weights
