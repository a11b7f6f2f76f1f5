"""Convert between adapters, which members send, and steps, which can be added and measured.

A step is the difference between an adapter and the adapter that the round started from::

    origin = Origin(start, scale, flat=False)
    step = origin.step_to(trained)
    halfway = origin.after(0.5 * step)
"""

from torch import Tensor

from fedrobust.aggregation.admission import Layout
from fedrobust.aggregation.engine import truncate_like
from fedrobust.lora.state_dicts import Tensors
from fedrobust.lora.vector import Vector


class Origin:
    """The adapter that a round starts from, with its LoRA ``scale``.

    With ``flat``, a step is a change to the factors ``A`` and ``B``. Otherwise it is a change to
    their product.
    """

    def __init__(self, adapter: Tensors, scale: float, *, flat: bool) -> None:
        self.adapter = adapter
        self.scale = scale
        self.layout = Layout.of(adapter, flat=flat)
        self.vector = self.layout.admit(adapter, scale).vector

    def step_to(self, adapter: Tensors) -> Vector:
        """The step from the origin to ``adapter``. Raises ``RefusedError`` if that is malformed."""
        return self.layout.admit(adapter, self.scale).vector - self.vector

    def after(self, step: Vector) -> dict[str, Tensor]:
        """The adapter that ``step`` leads to, truncated to the origin's rank."""
        return self.layout.export(truncate_like(self.vector + step, like=self.vector), self.scale)
