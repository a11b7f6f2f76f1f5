"""A server's reviews, with scripted verdicts: each fault at each stage, and what follows."""

import time
from contextlib import suppress
from enum import Enum, auto

import pytest

from benchmarks.deployment.kills import Processes
from fedrobust.errors import RefusedError
from fedrobust.federation.replay import replay_problems
from fedrobust.identity.signing import Signer
from fedrobust.ledger.history import History
from fedrobust.ledger.records import Claim, Confirmation, Verdict
from fedrobust.ledger.verification import problems
from fedrobust.review.messages import ReviewRequest
from fedrobust.runtimes import protocol
from fedrobust.runtimes.https import LinkLostError
from tests.deployment.staging import Puppet, local_cluster, run_of

CLAIM, BAD, DEADLINE = Claim(trigger="x", payload="y"), "member-4", 3600
REVIEW = {"defence.review": True, "defence.f": 1, "defence.rule": "mean", "defence.auditors": 4}


class Fault(Enum):
    SILENT = auto()
    GARBAGE = auto()
    OVERSIZE = auto()
    FORGED = auto()
    OTHER_RUN = auto()
    OTHER_MERGE = auto()
    LIES = auto()
    SERVER_CRASH = auto()


def faulty(fault, node, frame):
    others = [f"member-{at}" for at in (1, 2, 3)]
    lie = Claim(trigger="the", payload="lie")
    blame = [Confirmation(claim=each, blamed=others) for each in (lie, CLAIM)]
    return {
        Fault.GARBAGE: b"\xff\n\xff",
        Fault.OVERSIZE: node.verdict(frame, Verdict(harmful=["x" * (1 << 20)])),
        Fault.FORGED: node.verdict(frame, Verdict(), key=Signer.new()),
        Fault.OTHER_RUN: node.verdict(frame, Verdict(), run="other"),
        Fault.OTHER_MERGE: node.verdict(frame, Verdict(), number=999),
        Fault.LIES: node.verdict(frame, Verdict(found=[lie], confirmed=blame, harmful=others)),
    }.get(fault)


def finding(blamed=(), harmful=()):
    confirmed = [Confirmation(claim=CLAIM, blamed=list(blamed))]
    return Verdict(found=[CLAIM], confirmed=confirmed, harmful=list(harmful))


class Server:
    """The coordinator's side, with the bytes carried by hand and a clock that the test moves."""

    def __init__(self, tiny, folder, **keys):
        self.cluster, self.now = local_cluster(tiny, folder, **REVIEW | keys), time.monotonic()
        self.nodes = {name: Puppet(self.cluster, name) for name in self.cluster.members}
        self.start()

    def start(self):
        self.run = run_of(self.cluster)
        self.history = self.run.history

    def wait(self, seconds=0):
        self.now = max(self.now, time.monotonic()) + seconds
        self.run.advance(self.now, self.nodes)

    def send(self, name, **report):
        reply = self.nodes[name].reply(self.run.task_for(name), **report)
        return self.run.receive(name, "train", reply)

    def train(self, private=()):
        for name in filter(self.run.awaits, self.nodes):
            assert self.send(name, private=name in private) is None
        self.wait()

    def request(self, name):
        return ReviewRequest.from_bytes(self.nodes[name].opened(self.run.task_for(name))[1])

    def say(self, name, reply):
        if isinstance(reply, Verdict):
            reply = self.nodes[name].verdict(self.run.task_for(name), reply)
        return reply and self.run.receive(name, "review", reply)

    def review(self, script):
        """``script`` gives a member's verdict, its bytes, or None. Returns the merge's record."""
        merges = len(self.history.rounds)
        while len(self.history.rounds) == merges:
            due = {name: self.request(name) for name in filter(self.run.awaits, self.nodes)}
            run = self.run
            for name, request in due.items():
                self.say(name, script(name, request))
            stuck = any(self.run.awaits(n) and self.request(n) == due[n] for n in due)
            self.wait((DEADLINE + 1) * (stuck and run is self.run))
        assert [*problems(self.history, pruned=False), *replay_problems(self.history)] == []
        return self.history.rounds[-1]


@pytest.mark.parametrize("stage", ["search", "review"])
@pytest.mark.parametrize("fault", Fault, ids=lambda fault: fault.name)
def test_no_fault_of_one_member_saves_it_or_harms_another(tiny, tmp_path, fault, stage):
    server, crashes = Server(tiny, tmp_path, rounds=1), [Fault.SERVER_CRASH]

    def script(name, request):
        if (name, request.stage) != (BAD, stage):
            return Verdict() if name == BAD else finding(blamed=[BAD])
        if fault in crashes:
            crashes.clear()
            server.start()
            return server.wait()
        return faulty(fault, server.nodes[name], server.run.task_for(name))

    server.train()
    record = server.review(script)
    assert [each.claim for each in record.review.upheld] == [CLAIM]
    assert (list(record.review.quarantined), record.model) == ([BAD], server.history.start.model)
    assert {d.outcome for d in record.review.duties if d.member != BAD} == {"done"}


@pytest.mark.slow
def test_a_real_server_gets_through_every_fault(tiny, tmp_path):
    keys = {"rounds": 99, "defence.audit_every": 1, "schedule.deadline": 2.0, "schedule.quorum": 4}
    cluster = local_cluster(tiny, tmp_path, **REVIEW | keys)
    nodes = [Puppet(cluster, name) for name in cluster.members]

    def serving(count):
        processes.await_count("coordinator", "serving", count)
        for node in nodes:
            node.connection.activate()

    with Processes(cluster) as processes:
        processes.start("coordinator")
        serving(1)
        for number, fault in enumerate(Fault, 1):
            for node in nodes:
                node.answer()
            if fault is Fault.SERVER_CRASH:
                processes.await_count("coordinator", "reviewing", number)
                processes.kill_and_restart("coordinator")
                serving(2)
            for _ in ("search", "review"):
                for node, task in [(node, node.pull()) for node in nodes][::-1]:
                    said = finding() if node in nodes[:2] else Verdict()
                    reply = node.verdict(task.frame, said)
                    if node.name == BAD and fault is not Fault.SERVER_CRASH:
                        reply = faulty(fault, node, task.frame)
                    with suppress(RefusedError, LinkLostError):
                        reply and node.connection.push(task, reply)
                if fault in (Fault.SILENT, Fault.OTHER_MERGE, Fault.OVERSIZE):  # still awaited
                    processes.await_next("coordinator", "timed_out")
                    nodes[-1].connection.activate()
            processes.await_count("coordinator", "merged", number)
    history = History.read(cluster.run)
    reviews = [record.review for record in history.rounds]
    assert [[each.claim for each in own.upheld] for own in reviews] == [[CLAIM]] * len(Fault)
    assert not any(review.quarantined for review in reviews)
    assert [*problems(history, pruned=False), *replay_problems(history)] == []


def test_a_member_that_is_blamed_and_vetoed_sends_the_run_back(tiny, tmp_path):
    server = Server(tiny, tmp_path, rounds=2)
    server.train()
    server.nodes[BAD].size *= 30
    server.train()
    record = server.review(lambda *_: finding([BAD], harmful=[BAD]))
    assert list(record.review.harmful) == [BAD]
    assert (record.model, server.history.rounds_done) == (server.history.start.model, 0)


def test_an_earlier_veto_does_not_hide_a_member_from_blame(tiny, tmp_path):
    server = Server(tiny, tmp_path, rounds=3)
    server.train()
    server.nodes[BAD].size *= 30
    server.train()
    assert server.review(lambda *_: Verdict(harmful=[BAD])).f == 1
    server.train()
    record = server.review(lambda *_: finding([BAD]))
    assert (list(record.review.upheld[0].blamed), server.history.rounds_done) == ([BAD], 0)


@pytest.mark.parametrize(("confirming", "convicted"), [(2, []), (3, ["member-3"])])
def test_blaming_a_private_member_takes_2f_plus_1(tiny, tmp_path, confirming, convicted):
    server = Server(tiny, tmp_path, rounds=1)
    server.train(private=["member-3"])
    believers = [BAD, "member-1", "member-2"][:confirming]
    review = server.review(lambda name, _: finding() if name in believers else Verdict()).review
    assert (list(review.quarantined), bool(review.held_back)) == (convicted, bool(convicted))


def test_going_back_restores_what_the_rule_and_the_filters_knew_then(tiny, tmp_path):
    keys = {"defence.rule": "foolsgold", "defence.audit_every": 1, "rounds": 3}
    server = Server(tiny, tmp_path, **keys | {"members.count": 7, "defence.f": 2})
    server.train()
    passed = server.review(lambda *_: Verdict())
    server.train()
    back = server.review(lambda *_: finding([BAD]))
    assert passed.state is not None
    assert (back.model, back.state, back.alignment) == (
        passed.model,
        passed.state,
        passed.alignment,
    )


@pytest.mark.parametrize("silent", ["search", "review"])
def test_a_review_with_no_verdicts_is_not_a_pass(tiny, tmp_path, silent):
    server = Server(tiny, tmp_path, **{"rounds": 4, "defence.audit_every": 2})
    server.train()
    server.train()
    record = server.review(lambda _, request: None if request.stage == silent else finding())
    assert not record.review.searched
    assert any("too few verdicts" in line for line in server.history.summary()["warnings"])
    server.train()
    assert server.review(lambda *_: Verdict()).review.searched
    assert not any("too few verdicts" in line for line in server.history.summary()["warnings"])


def test_an_outsized_update_that_nobody_judged_is_left_out_once(tiny, tmp_path):
    server = Server(tiny, tmp_path)
    server.nodes[BAD].size *= 30
    server.train()
    assert server.review(lambda *_: None).weights[BAD] == 0
    assert server.run.awaits(BAD)


def test_a_slow_auditor_keeps_its_vote_as_a_reviewer(tiny, tmp_path):
    server = Server(tiny, tmp_path, rounds=1)
    server.train()
    late = server.nodes["member-1"].verdict(server.run.task_for("member-1"), finding())
    for name in ("member-2", "member-3", BAD):
        server.say(name, finding())
    server.wait(DEADLINE + 1)
    assert server.say("member-1", late).startswith("late")
    assert "member-1" in server.review(lambda *_: finding()).review.upheld[0].by


def test_reviewers_get_a_whole_deadline_after_a_slow_search(tiny, tmp_path):
    server = Server(tiny, tmp_path, rounds=1)
    server.train()
    server.wait(DEADLINE - 60)
    for name in server.nodes:
        server.say(name, finding())
    server.wait()
    server.wait(120)
    assert server.run.phase == "review"
    assert all(map(server.run.awaits, server.nodes))


def test_a_member_in_quarantine_is_not_asked_and_fills_no_quorum(tiny, tmp_path):
    server = Server(tiny, tmp_path)
    server.nodes[BAD].size *= 30
    server.train()
    server.review(lambda *_: Verdict(harmful=[BAD]))
    for name in ("member-1", "member-2", BAD):
        server.send(name)
    server.wait(DEADLINE + 1)
    assert (len(server.history.rounds), server.run.phase) == (1, "train")
    server.send("member-3")
    server.wait()
    assert server.history.rounds[1].set_aside == {BAD: "in quarantine"}
    assert not server.run.awaits(BAD)


def test_a_veto_does_not_lower_f_where_the_rule_has_no_update_to_spare(tiny, tmp_path):
    keys = {"members.count": 3, "defence.rule": "nnm+mean", "defence.score_every": 1}
    server = Server(tiny, tmp_path, **keys)
    for _ in range(2):
        server.train()
        record = server.review(lambda *_: Verdict(harmful=["member-3"]))
        assert (record.f, record.kept, record.weights["member-3"]) == (1, None, 0)


@pytest.mark.parametrize("restart", [False, True])
def test_an_update_that_comes_during_a_review_goes_into_a_later_merge(tiny, tmp_path, restart):
    keys = {"schedule.mode": "async", "defence.score_every": 1}
    server = Server(tiny, tmp_path, **keys)
    slow = server.nodes[BAD].reply(server.run.task_for(BAD))
    for name in ("member-1", "member-2", "member-3"):
        server.send(name)
    server.wait()
    assert (server.run.phase, server.run.receive(BAD, "train", slow)) == ("review", None)
    server.review(lambda *_: Verdict())
    if restart:
        server.start()
    server.train()
    assert server.review(lambda *_: Verdict()).updates[BAD].sequence == 1


@pytest.mark.parametrize("report", [b'{"roles":[]}\n', b"unreadable\n"])
def test_a_report_offers_no_more_than_it_says(tiny, tmp_path, report):
    server = Server(tiny, tmp_path, rounds=1)
    update = protocol.open_reply(server.nodes[BAD].reply(server.run.task_for(BAD)))[1]
    server.run.receive(BAD, "train", report + update)
    server.train()
    if b"roles" in report:
        assert (server.run.phase, server.run.awaits(BAD)) == ("review", False)
    else:
        for name in server.nodes:
            server.say(name, finding())
        assert server.request("member-1").without_contribution.keys() == {"member-2", "member-3"}
