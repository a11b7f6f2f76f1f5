"""The default rule: filter outliers only among members who share a task."""

from dataclasses import replace
from itertools import compress

import numpy as np
import torch

from fedrobust import seeds
from fedrobust.aggregation.geometry import RELATED, SHARED_TASK, median_cosines
from fedrobust.aggregation.rules.caf import CAF
from fedrobust.aggregation.rules.even import Even
from fedrobust.aggregation.steps import Array, Rule, Updates


class Auto(Rule):
    """Run ``caf`` among members who share a task, and give the others their ``even`` share.

    Needs ``n ≥ 2f + 1``. Members share a task if, in the first merge, the usual update is much
    like the others, and at most ``f`` are unrelated to them. To point against them is to be
    related. That is decided once: later on, attackers could make honest updates alike by giving
    them the same damage to repair. A member joins ``caf`` from the first merge in which its own
    update is related, so one with a task of its own keeps its share whenever it arrives.
    """

    takes_longer_steps = True

    def comparable(self, updates: Updates) -> Array:
        likeness, state = np.abs(median_cosines(updates.cosines)), updates.state
        related = likeness >= RELATED
        # State holds only tensors, so members are known by numbers.
        keys = [{seeds.derive(name) for name in updates.senders(at)} for at in range(updates.n)]
        if "shared" not in state:
            shared = np.median(likeness) >= SHARED_TASK and related.sum() >= updates.n - updates.f
            state["shared"] = torch.tensor(bool(shared))
            state["related"] = torch.tensor([], dtype=torch.int64)
        if "related" in state:
            known = set(state["related"].tolist()).union(*compress(keys, related))
            state["related"] = torch.tensor(sorted(known), dtype=torch.int64)
            compared = [known.issuperset(senders) for senders in keys]
        else:  # a stored run that lists who is unrelated
            unrelated = set(state["unrelated"].tolist()).difference(*compress(keys, related))
            state["unrelated"] = torch.tensor(sorted(unrelated), dtype=torch.int64)
            compared = [unrelated.isdisjoint(senders) for senders in keys]
        return np.array(compared) & bool(state["shared"])

    def __call__(self, updates: Updates) -> Array:
        n = updates.n
        compared = self.comparable(updates)
        if not compared.any():
            return Even()(updates)
        weights = np.zeros(n) if compared.all() else np.minimum(Even()(updates), 1 / n) * ~compared
        group = replace(updates.mixed(np.eye(n)[compared]), f=updates.f * int(compared.sum()) // n)
        weights[compared] = CAF()(group) * (1 - weights.sum())
        updates.explain(compared, "it lies far from the updates of others who share its task")
        return weights
