"""Loss scaling, without which small gradients round to zero in float16.

The loss is multiplied by a large number before the backward pass, and the gradients are divided by
it afterwards.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

_FIRST_SCALE = 4.0**7
_BACK_OFF = 4
"""What the scale is divided by after an overflow."""


class LossScale:
    """The scale for one turn's steps. In other dtypes than float16 it is 1, and checks nothing.

    torch's ``GradScaler`` skips a step that overflows, and a turn may have only three. Here that
    step's gradients are computed again, at a lower scale.
    """

    def __init__(self, dtype: torch.dtype) -> None:
        self._scale = _FIRST_SCALE if dtype == torch.float16 else 1.0

    def backpropagate(self, backward: Callable[[float], Sequence[Tensor]]) -> None:
        """Leave the gradients of the unscaled loss in place.

        ``backward(scale)`` must compute those of the loss times ``scale`` anew, and return them.
        """
        while True:
            gradients = backward(self._scale)
            if not gradients or self._scale <= 1:
                return
            if torch.nn.utils.get_total_norm(gradients, torch.inf).isfinite():
                torch._foreach_div_(list(gradients), self._scale)
                return
            self._scale /= _BACK_OFF
