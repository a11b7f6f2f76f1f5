from collections import Counter

import pytest

from fedrobust.federation.review.hearing import Brief, Hearing
from fedrobust.federation.review.papers import Docket, sealed
from fedrobust.federation.review.roles import Offer, draw, line_up
from fedrobust.ledger.records import Claim, Confirmation, Verdict
from fedrobust.membership.keys import Signer, digest

KEYS = {name: Signer.for_simulation(0, name) for name in "abcdefg"}
CLAIM = Claim(trigger="x", payload="y")


def hearing(auditors=0, claims=(CLAIM,)):
    docket = Docket("review", 3, b"merge", claims=claims, calm=b"calm", including={"g": b"g"})
    keys = {name: [key.public] for name, key in KEYS.items()}
    offers, without = dict.fromkeys(KEYS, Offer()), {name: name.encode() for name in KEYS}
    return Hearing(Brief("run", keys, 2, offers, {}, "draw", auditors, docket, lambda: without))


def say(held, name, verdict, signer=None, run="run"):
    docket = Docket.from_bytes(held.docket(name).to_bytes())
    return held.receive(name, sealed(verdict, docket, run, name, KEYS[signer or name]))


@pytest.mark.parametrize(("accusers", "convicted"), [("ab", False), ("abg", False), ("abc", True)])
def test_it_takes_f_plus_one_others_to_convict_and_silence_blocks_nothing(accusers, convicted):
    held = hearing()
    for name in accusers:
        assert (name in held.docket(name).without, len(held.docket(name).without)) == (False, 6)
        blame = [Confirmation(claim=CLAIM, blamed=["g"])] * 2
        say(held, name, Verdict(confirmed=blame, harmful=["g", "g", "f"]))
    held.time_out()
    review = held.review()
    assert ([*review.harmful], [n for u in review.upheld for n in u.blamed]) == (
        ["g"] * convicted,
    ) * 2
    assert (held.waiting, Counter(d.outcome for d in review.duties)["no verdict"]) == (
        [],
        7 - len(accusers),
    )


def test_liars_and_one_mistaken_reviewer_uphold_a_claim_and_blame_nobody():
    held = hearing()
    for name in "abcdef":
        say(held, name, Verdict(confirmed=[Confirmation(claim=CLAIM, blamed=["g"])] * (name < "d")))
    held.time_out()
    assert [(each.by, each.blamed) for each in held.review().upheld] == [(["a", "b", "c"], {})]


def test_a_failed_auditor_is_replaced_until_f_have_been():
    held, called = hearing(auditors=1, claims=()), []
    called += held.waiting
    assert "not the sender's" in say(
        held, called[0], Verdict(), signer="b" if called[0] == "a" else "a"
    )
    called += held.waiting
    assert "replay" in say(held, called[1], Verdict(), run="other")
    called += held.waiting
    held.time_out()
    assert (len(set(called)), held.stage) == (3, "review")


def test_roles_follow_capability_record_and_speed_and_then_the_draw():
    offers = dict.fromkeys("abcd", Offer(seconds=9)) | {
        "s": Offer(seconds=99),
        "w": Offer(["reviewer"]),
    }
    orders = [[*line_up("auditor", offers, {"a": 1}, str(seed))] for seed in range(20)]
    assert {tuple(order[3:]) for order in orders} == {("s", "a")}
    assert {order[0] for order in orders} == {*"bcd"}


def test_each_draw_is_fixed_by_the_one_before():
    assert digest(draw("secret", 5).encode()) == draw("secret", 4) != draw("other", 4)
