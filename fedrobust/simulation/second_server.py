"""A simulation's second server. Its key follows from the seed, so the simulator can unmask updates.

The coordinator only ever asks it. Unmasking is for simulated attackers, who see every honest
update, and for ``audit --leaks``, which compares a hidden update with the same one in the clear.
"""

import shutil
from dataclasses import replace

from fedrobust.aggregation.origin import Origin
from fedrobust.federation.pipeline import RoundPipeline
from fedrobust.federation.rounds import RecordedRound
from fedrobust.hiding import masks
from fedrobust.hiding.merging import HiddenUpdates
from fedrobust.hiding.second_server import Request, SecondServer
from fedrobust.hiding.shares import INTEGER_LENGTH
from fedrobust.ledger.history import History
from fedrobust.lora.state_dicts import decode
from fedrobust.lora.vector import Vector
from fedrobust.member.carried import CARRIED


class SimulatedSecondServer:
    """The real ``SecondServer``, in this process."""

    def __init__(self, history: History, seed: int) -> None:
        self._history = history
        self._keys = {member.name: [member.key or ""] for member in history.start.members}
        # A resumed simulation trains its open round again, with new masks. So it starts afresh.
        folder = history.store.folder / CARRIED / "second-server"
        shutil.rmtree(folder, ignore_errors=True)
        self._server = SecondServer(masks.key_for_simulation(seed), folder)

    def ask(self, request: Request) -> bytes:
        return self._server.answer(request, self._keys)

    def unmask(self, hidden: HiddenUpdates, member: str) -> Vector:
        """A member's step, as the two servers would see it if they colluded."""
        commitment = hidden.commitments[member]
        integers = masks.signed(hidden.share_of(member) - self._server.mask_of(commitment))
        return hidden.coordinates.step(integers * (commitment.length / INTEGER_LENGTH))

    def in_the_clear(self, recorded: RecordedRound) -> RoundPipeline:
        """The round's pipeline, as it would be if the updates so far had not been hidden."""
        assert recorded.hidden is not None, "the run hides its updates"
        pipeline = replace(recorded.pipeline)
        pipeline.rejected |= recorded.pipeline.rejected
        origin = Origin(decode(recorded.model), pipeline.scale, flat=pipeline.rule.flat)
        for member in recorded.updates:
            pipeline.admit(member, origin.after(self.unmask(recorded.hidden, member)))
        return pipeline
