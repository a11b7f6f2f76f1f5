"""``privacy.clip``: clip a whole update and add Gaussian noise to it, before it is sent.

This protects a member's whole data set as one unit, where DP-SGD protects each row. It needs far
more noise for the same ε.
"""

import math
import secrets
from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor

from fedrobust.lora.state_dicts import Tensors
from fedrobust.training.privacy.budget import opacus_accountants

_RENYI_ORDERS = (1 + np.geomspace(1e-3, 1e4, 400)).tolist()


def clip_and_add_noise(
    start: Tensors, trained: Tensors, clip: float, noise: float
) -> dict[str, Tensor]:
    """Clip the change from ``start`` to ``trained``, add noise, and return the adapter to send.

    ``clip`` is the greatest norm of the whole change, and the noise's standard deviation is
    ``clip * noise``. A change that is not finite becomes zero, since sending it would tell
    something about the data.
    """
    changes = {key: (trained[key] - start[key]).double() for key in start}
    norm = torch.stack([change.norm() for change in changes.values()]).norm()
    clip_factor = clip / norm.clamp(min=clip)
    rng = np.random.default_rng(secrets.randbits(128))
    adapter = {}
    for key, change in changes.items():
        clipped = change * clip_factor if norm.isfinite() else torch.zeros_like(change)
        gaussian = torch.from_numpy(rng.normal(0, clip * noise, tuple(change.shape)))
        adapter[key] = (start[key] + clipped + gaussian).float()
    return adapter


def epsilon(releases: Mapping[float, int], delta: float) -> float:
    """The ε that has been spent, by Opacus's Rényi accountant.

    ``releases`` gives the number of updates that were sent at each level of noise.
    """
    if 0 in releases:  # an update was sent with no noise
        return math.inf
    accountant = opacus_accountants().RDPAccountant()
    # Two data sets' clipped changes can be twice the clip apart, so the noise counts half.
    sampling_rate = 1.0
    accountant.history = [(noise / 2, sampling_rate, count) for noise, count in releases.items()]
    return float(accountant.get_epsilon(delta, alphas=_RENYI_ORDERS))
