from types import SimpleNamespace

import numpy as np
import pytest

from fedrobust.hiding import masks
from fedrobust.hiding.second_server import SecondServer, SketchRequest, SumRequest
from fedrobust.hiding.shares import Turn, hide, read_share
from fedrobust.identity.signing import Signer


@pytest.fixture
def ten(tmp_path):
    """Ten members' hidden updates, of which the last is empty, and their second server."""
    key, turn = masks.new_key(), Turn(run="run", round=1, base="base", size=20_000)
    signers = {f"m{index}": Signer.new() for index in range(10)}
    values = np.random.default_rng(0).normal(size=(10, turn.size)).astype(np.float32)
    values[-1] = 0
    updates = dict(zip(signers, values, strict=True))
    commitments, shares = {}, {}
    for name, signer in signers.items():
        payload = hide(updates[name], turn, name, signer, masks.public_half(key))
        commitments[name], shares[name] = read_share(payload)
    keys = {name: [signer.public] for name, signer in signers.items()}

    def ask(request):  # a new server each time, as after a kill
        return SecondServer(key, tmp_path).answer(request, keys)

    def sketch(chosen=None, seed=7):
        return ask(
            SketchRequest(turn=turn, seed=seed, commitments=chosen or [*commitments.values()])
        )

    def total(*weights):
        return ask(SumRequest(turn=turn, weights=dict(zip(signers, weights, strict=False))))

    return SimpleNamespace(
        turn=turn,
        signers=signers,
        updates=updates,
        commitments=commitments,
        shares=shares,
        sketch=sketch,
        total=total,
    )
