from collections import Counter

import pytest

from fedrobust.identity.signing import Signer, digest
from fedrobust.ledger.records import Claim, Confirmation, Verdict
from fedrobust.review.messages import ReviewRequest, sign_verdict
from fedrobust.review.roles import Capabilities, calling_order, review_draw
from fedrobust.review.session import ReviewContext, ReviewSession

KEYS = {name: Signer.for_simulation(0, name) for name in "abcdefg"}
CLAIM = Claim(trigger="x", payload="y")


def session(auditors=0, claims=(CLAIM,)):
    request = ReviewRequest(
        "review",
        3,
        b"merge",
        claims=claims,
        without_outsized=b"calm",
        with_one_outsized={"g": b"g"},
    )
    keys = {name: [key.public] for name, key in KEYS.items()}
    capabilities, without = (
        dict.fromkeys(KEYS, Capabilities()),
        {name: name.encode() for name in KEYS},
    )
    return ReviewSession(
        ReviewContext(
            "run", keys, 2, capabilities, keys, 2, {}, "draw", auditors, request, lambda: without
        )
    )


def say(held, name, verdict, signer=None, run="run"):
    request = ReviewRequest.from_bytes(held.request(name).to_bytes())
    return held.receive(name, sign_verdict(verdict, request, run, name, KEYS[signer or name]))


@pytest.mark.parametrize(
    ("accusers", "vetoed", "blamed"),
    [("ab", [], []), ("abg", [], []), ("abc", ["g"], []), ("abcd", ["g"], ["g"])],
)
def test_f_plus_one_others_veto_one_more_convicts_and_silence_blocks_nothing(
    accusers, vetoed, blamed
):
    held = session()
    for name in accusers:
        assert (
            name in held.request(name).without_contribution,
            len(held.request(name).without_contribution),
        ) == (False, 6)
        blame = [Confirmation(claim=CLAIM, blamed=["g"])] * 2
        say(held, name, Verdict(confirmed=blame, harmful=["g", "g", "f"]))
    held.time_out()
    review = held.tally()
    assert [*review.harmful] == vetoed
    assert [name for claim in review.upheld for name in claim.blamed] == blamed
    assert (held.waiting, Counter(d.outcome for d in review.duties)["no verdict"]) == (
        [],
        7 - len(accusers),
    )


@pytest.mark.parametrize(
    ("answered", "objection", "still_due"), [("abcde", [], 0), ("abcd", [], 3), ("abcde", ["g"], 2)]
)
def test_stragglers_are_excused_only_if_they_cannot_change_the_result(
    answered, objection, still_due
):
    held = session(claims=())
    for name in answered:
        say(held, name, Verdict(harmful=objection if name == "a" else []))
    held.excuse_stragglers()
    assert len(held.waiting) == still_due
    if not still_due:
        assert [duty.outcome for duty in held.tally().duties] == ["done"] * 5
        assert not held.unjudged


def test_liars_and_one_mistaken_reviewer_uphold_a_claim_and_blame_nobody():
    held = session()
    for name in "abcdef":
        say(held, name, Verdict(confirmed=[Confirmation(claim=CLAIM, blamed=["g"])] * (name < "d")))
    held.time_out()
    assert [(each.by, each.blamed) for each in held.tally().upheld] == [(["a", "b", "c"], {})]


def test_a_failed_auditor_is_replaced_until_f_have_been():
    held, called = session(auditors=1, claims=()), []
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
    capabilities = dict.fromkeys("abcd", Capabilities(seconds=9)) | {
        "s": Capabilities(seconds=99),
        "w": Capabilities(["reviewer"]),
    }
    orders = [[*calling_order("auditor", capabilities, {"a": 1}, str(seed))] for seed in range(20)]
    assert {tuple(order[3:]) for order in orders} == {("s", "a")}
    assert {order[0] for order in orders} == {*"bcd"}


def test_each_draw_is_fixed_by_the_one_before():
    assert (
        digest(review_draw("secret", 5).encode())
        == review_draw("secret", 4)
        != review_draw("other", 4)
    )
