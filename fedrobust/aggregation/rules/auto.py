"""The default rule: filter outliers only among members who share a task.

An outlier filter would take the weight of an honest member whose task differs from the others'. So
this rule first asks, from the cosines between updates, who shares a task. See
docs/explanation/default-defence.md.
"""

from dataclasses import replace
from itertools import compress

import numpy as np
import torch
from torch import Tensor

from fedrobust import seeds
from fedrobust.aggregation.geometry import RELATED_COSINE, SHARED_TASK_COSINE, median_cosines
from fedrobust.aggregation.rules.caf import CAF
from fedrobust.aggregation.rules.even import Even
from fedrobust.aggregation.steps import Array, Rule, Updates


class Auto(Rule):
    """Run ``caf`` among members who share a task, and give the others their ``even`` share.

    Needs ``n ≥ 2f + 1``. An update's similarity is the absolute value of its median cosine with the
    others, so an update that points against them counts as related to them. Members share a task
    if, in the first merge, the median similarity is high and at most ``f`` updates are unrelated.

    That is decided only once. Later on, attackers could make honest updates alike by giving them
    the same damage to repair.

    A member joins the ``caf`` group from the first merge in which its update is related. So a
    member with a task of its own keeps its even share, in whichever round it arrives.
    """

    takes_longer_steps = True

    def __call__(self, updates: Updates) -> Array:
        n = updates.n
        in_group = self.comparable(updates)
        if not in_group.any():
            return Even()(updates)

        # Members outside the group get their weight from ``even``, up to 1/n.
        weights = np.zeros(n)
        if not in_group.all():
            weights[~in_group] = np.minimum(Even()(updates), 1 / n)[~in_group]

        # ``caf`` divides the remaining weight, with an ``f`` in proportion to the group's size.
        group_f = updates.f * int(in_group.sum()) // n
        group = replace(updates.mixed(np.eye(n)[in_group]), f=group_f)
        weights[in_group] = CAF()(group) * (1 - weights.sum())
        updates.explain(in_group, "it lies far from the updates of others who share its task")
        return weights

    def comparable(self, updates: Updates) -> Array:
        """Return True for each update in the ``caf`` group, and remember the group in the state."""
        state = updates.state
        similarity = np.abs(median_cosines(updates.cosines))
        is_related = similarity >= RELATED_COSINE
        if "shared" not in state:  # the first merge
            mostly_similar = np.median(similarity) >= SHARED_TASK_COSINE
            few_unrelated = is_related.sum() >= updates.n - updates.f
            state["shared"] = torch.tensor(bool(mostly_similar and few_unrelated))
            state["related"] = _as_tensor(set())

        ever_related = _remember_related(updates, is_related)
        if not state["shared"]:
            return np.zeros(updates.n, dtype=bool)
        return np.array(ever_related)


def _remember_related(updates: Updates, is_related: Array) -> list[bool]:
    """Record who is related now. Return whether all the senders of each update ever have been."""
    state = updates.state
    # The state can hold only tensors, so members are known by numbers derived from their names.
    sender_ids = [set(map(seeds.derive, updates.senders(index))) for index in range(updates.n)]
    related_now = set[int]().union(*compress(sender_ids, is_related))

    if "related" in state:
        related = set(state["related"].tolist()) | related_now
        state["related"] = _as_tensor(related)
        return [related.issuperset(senders) for senders in sender_ids]

    # Some stored runs list the unrelated members instead.
    unrelated = set(state["unrelated"].tolist()) - related_now
    state["unrelated"] = _as_tensor(unrelated)
    return [unrelated.isdisjoint(senders) for senders in sender_ids]


def _as_tensor(member_ids: set[int]) -> Tensor:
    return torch.tensor(sorted(member_ids), dtype=torch.int64)
