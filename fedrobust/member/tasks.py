"""``Task``: what a member is asked to train, and how it signs its answer."""

from dataclasses import dataclass

from torch import Tensor

from fedrobust.identity.signing import Envelope, Signer, digest, frame
from fedrobust.lora.state_dicts import TransportName, widened


@dataclass(frozen=True)
class Task:
    """An order to train from one version of the model."""

    run: str
    round: int
    """One more than the model's version."""
    base: str
    """The model's name in the ledger."""
    model: bytes
    flat: bool
    """Whether the rule judges factors one by one, rather than their product."""
    turn: int
    """Which of its batches the member takes. In synchronous rounds, this is ``round``."""
    stage: int
    """Which planned round's learning rate applies. Likewise."""
    transport: TransportName = "float32"

    @property
    def start(self) -> dict[str, Tensor]:
        return widened(self.model)

    def sign(self, name: str, key: Signer, payload: bytes) -> bytes:
        """``payload`` as that member's answer to this task."""
        envelope = Envelope(
            run=self.run,
            organisation=name,
            sequence=self.round,
            base=self.base,
            payload=digest(payload),
        )
        return frame(envelope.signed(key), payload)


@dataclass(frozen=True)
class Memory:
    """A member's last update, and the model that it started from."""

    start: bytes
    sent: bytes
