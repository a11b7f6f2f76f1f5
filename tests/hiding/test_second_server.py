"""A coordinator that tries to single a member out."""

import numpy as np
import pytest
import safetensors.numpy

from fedrobust.errors import RefusedError
from fedrobust.hiding import masks
from fedrobust.hiding.shares import INTEGER_LENGTH
from fedrobust.identity.signing import Signer


def opened(ten, *weights):
    total = -safetensors.numpy.load(ten.total(*weights))["sum"]
    for weight, share in zip(weights, ten.shares.values(), strict=False):
        masks.add_multiple(total, weight, share)
    return masks.signed(total)


def test_a_fair_sum_opens_and_a_share_alone_is_noise(ten):
    ten.sketch()
    weights = [800, 800, 500, 400, -400, 3]
    units = [update / np.linalg.norm(update) for update in list(ten.updates.values())[:6]]
    expected = INTEGER_LENGTH * np.array(weights) @ units
    assert np.linalg.norm(opened(ten, *weights) - expected) < 2e-3 * np.linalg.norm(expected)
    assert abs(np.corrcoef(masks.signed(ten.shares["m0"]), ten.updates["m0"])[0, 1]) < 0.03


@pytest.mark.parametrize(
    "weights",
    [
        [1000],
        [1000, 1, 1, 1, 1, 1, 1, 1, 1],
        [1000, 1000, 1000, 1000],  # three of these may be the coordinator's friends
        [1000, 1000, 1000, 1000, 0, 0, 0, 0, 0, 1000],  # the last is empty
        [1, 2**32, 2**32, 2**32, 2**32, 2**32],
        [0] * 10,
    ],
)
def test_weights_under_which_an_update_stands_out_are_refused(ten, weights):
    ten.sketch()
    with pytest.raises(RefusedError, match="weigh"):
        ten.total(*weights)
    assert ten.total(*[5] * 5), "a refusal does not use the round up"


def test_no_update_shows_in_the_remainder_of_a_sum(ten):
    ten.sketch()
    remainders = opened(ten, 8001, *[8000] * 8) % 8000
    remainders = np.where(remainders > 4000, remainders - 8000, remainders)
    assert abs(np.corrcoef(remainders, ten.updates["m0"])[0, 1]) < 0.03


def test_a_round_has_one_sketch_and_one_sum_however_often_they_are_asked_for(ten):
    with pytest.raises(RefusedError, match="not been sketched"):
        ten.total(*[5] * 9)
    first = ten.sketch([*ten.commitments.values()][:8])
    assert ten.sketch() == first, "those who come later are not let in"
    with pytest.raises(RefusedError, match="sketched already"):
        ten.sketch(seed=8)
    with pytest.raises(RefusedError, match="not sketched"):
        ten.total(*[5] * 9)
    assert ten.total(*[5] * 8) == ten.total(*[5] * 8)
    with pytest.raises(RefusedError, match="other weights"):
        ten.total(*[5] * 7)


def test_a_crowd_cannot_be_made_up(ten):
    victim, *others = ten.commitments.values()
    other_adapter = ten.turn.model_copy(update={"base": "another"})
    crowds = {
        "5 or more": [victim, *others[:3]],
        "named once": [victim] * 5,
        "did not sign": [victim, *(other.signed(Signer.new()) for other in others)],
        "another round or adapter": [
            victim,
            *(
                other.model_copy(update={"turn": other_adapter}).signed(ten.signers[other.member])
                for other in others
            ),
        ],
    }
    for reason, crowd in crowds.items():
        with pytest.raises(RefusedError, match=reason):
            ten.sketch(crowd)


def test_copying_a_members_key_does_not_get_its_mask(ten):
    victim, friend, *others = ten.commitments.values()
    copy = friend.model_copy(update={"key": victim.key}).signed(ten.signers[friend.member])
    sketches = safetensors.numpy.load(ten.sketch([victim, copy, *others]))
    assert (sketches["m0"] != sketches["m1"]).all()
