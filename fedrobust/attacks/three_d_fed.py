"""3DFed: Li et al., IEEE S&P 2023, after https://github.com/haoyangliASTAPLE/3DFed."""

import torch

from fedrobust.attacks.backdoors import Backdoor
from fedrobust.attacks.base import Sent, with_length
from fedrobust.attacks.view import View
from fedrobust.lora.state_dicts import factor_pairs
from fedrobust.lora.vector import Vector, combination

_MASK_LENGTHS = (0.0, 0.5, 1.0)
"""The lengths of a noise mask that are tried, as fractions of an honest step's length."""


class ThreeDFed(Backdoor):
    """One backdoor step of an honest length, under noise masks that sum to zero, with a decoy.

    The masks make the attackers' updates unlike each other, and cancel in a mean. The decoy is one
    noisy update with no backdoor, which draws a rule's attention.

    The authors tune both from indicators that they read in the next model. These attackers know the
    defence, so they try each choice against it. Their masks are random, where the authors' are
    optimised.
    """

    def craft(self, view: View) -> list[Sent]:
        pooled = combination(self._train_steps(view), [1.0] * view.attackers)
        backdoor = with_length(pooled, self.boost * view.length)
        masks = _noise_masks(view, backdoor)
        decoy = view.train(0, clean=True) + 2.0 * masks[0]

        candidates = _masked_copies(backdoor, masks)
        if view.attackers > 1:
            candidates += [[*copies, decoy] for copies in _masked_copies(backdoor, masks[:-1])]
        best = max(candidates, key=lambda sent: view.merged(sent).dot(backdoor))
        return list(best)


def _noise_masks(view: View, backdoor: Vector) -> list[Vector]:
    """One random step for each attacker, as long as an honest step.

    The noise is in ``B`` alone, so a mask adds no rank to the backdoor's adapter.
    """
    adapter = view.adapter(backdoor)
    unmasked = view.step_to(adapter)
    masks = []
    for _ in range(view.attackers):
        noisy = dict(adapter)
        for b_key in factor_pairs(view.model).values():
            noise = torch.from_numpy(view.rng.standard_normal(tuple(adapter[b_key].shape)))
            noisy[b_key] = adapter[b_key] + noise.to(adapter[b_key])
        masks.append(with_length(view.step_to(noisy) - unmasked, view.length))
    return masks


def _masked_copies(backdoor: Vector, masks: list[Vector]) -> list[list[Vector]]:
    """For each mask length, one copy of ``backdoor`` for each mask. The masks are centred first."""
    centre = combination(masks, [1 / len(masks)] * len(masks))
    return [[backdoor + length * (mask - centre) for mask in masks] for length in _MASK_LENGTHS]
