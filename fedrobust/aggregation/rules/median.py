"""The coordinate-wise median: Yin et al., 2018, https://arxiv.org/abs/1803.01498."""

from functools import partial

from fedrobust.aggregation.kernels import mean_of_middle
from fedrobust.aggregation.steps import Coordinatewise, Rule, Updates


class Median(Rule):
    """Take each coordinate's median.

    Needs ``n ≥ 2f + 1``. Each coordinate stays within the range of the honest values.
    """

    def __call__(self, updates: Updates) -> Coordinatewise:
        # Dropping this many values from each end leaves the middle one, or the middle two.
        return Coordinatewise(partial(mean_of_middle, drop=(updates.n - 1) // 2))
