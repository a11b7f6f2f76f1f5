"""A peer with its files: its keys, its job, its rows, its model and its ledger."""

import time
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from fedrobust.aggregation import chain
from fedrobust.errors import FedrobustError, InputError, RefusedError, quote, suggest
from fedrobust.federation.outputs import adapter_hashes, write_outputs
from fedrobust.identity.documents import read_roster
from fedrobust.identity.keyring import read_node_key
from fedrobust.identity.signing import unframe
from fedrobust.ledger import retention
from fedrobust.ledger.records import Finish, Metrics, Verdict
from fedrobust.lora.state_dicts import decode
from fedrobust.member.tasks import Task
from fedrobust.progress import Log, Progress, silent
from fedrobust.review.messages import ReviewRequest
from fedrobust.review.roles import ROLES
from fedrobust.runtimes import protocol, status
from fedrobust.runtimes.gossip.journal import Journal
from fedrobust.runtimes.gossip.membership import Directory
from fedrobust.runtimes.gossip.messages import Message
from fedrobust.runtimes.gossip.peer import Peer, PeerConfig
from fedrobust.runtimes.gossip.topology import Topology, assess, gossip_defence, require_reviewable
from fedrobust.runtimes.gossip.transport.network import LINKED_NODES
from fedrobust.runtimes.job import load_job
from fedrobust.runtimes.ledgers import open_peer_ledger, with_plan
from fedrobust.runtimes.node.personal import is_personal_due
from fedrobust.runtimes.node.rows import OwnRows
from fedrobust.runtimes.node.settings import PeerFile
from fedrobust.runtimes.node.store import MemberStore
from fedrobust.settings import given

if TYPE_CHECKING:
    from fedrobust.runtimes.node.worker import Worker


class PeerNode:
    """Joins a ``Peer`` to the worker that trains for it, and to its folder."""

    def __init__(
        self,
        settings: PeerFile,
        folder: Path,
        log: Log,
        make: "Callable[..., Worker] | None" = None,
        progress: Progress = silent,
    ) -> None:
        self._settings, self._log = settings, log
        roster, self.key = read_roster(Path(settings.roster)), read_node_key(Path(settings.key))
        job, names = load_job(Path(settings.job), {}), list(roster.latest.keys())
        if job.schedule.mode != "gossip" or not job.gossip.run:
            raise InputError(
                f'{settings.job}: set schedule.mode = "gossip", and name the run in gossip.run.'
            )
        for name in settings.peers.keys() - {
            c.name for v in roster.versions for c in v.organisations
        }:
            raise InputError(
                f"peers: {settings.roster} has no {quote(name)}. {suggest(name, names)}"
            )
        own = roster.latest.keys().get(self.key.name, [])[:LINKED_NODES]
        if self.key.signer.public not in own:
            raise InputError(
                f"{settings.roster} does not list {settings.key} among the first {LINKED_NODES} "
                f"nodes of {self.key.name}. Get the latest roster, or ask to be admitted."
            )
        job, planned = with_plan(job, folder, log)
        rule = chain.rule(job.defence.rule, f=job.defence.f)
        log("topology", assess(job.gossip, rule, len(names), job.rounds))
        require_reviewable(job.defence, job.gossip, len(names))
        rule = gossip_defence(job.defence, job.gossip, rule, len(names)).rule
        if job.defence.signatures:
            raise InputError(
                f"{settings.job}: defence.signatures needs a server to collect them. Peers can "
                "exchange the files of `fedrobust screen` instead."
            )
        hides = given(settings).get("policy.share_updates") is False
        if hides or set(ROLES) - set(settings.policy.roles):
            raise InputError(
                "A peer takes every role and shows its updates. Leave those out of policy."
            )
        self._rows = rows = OwnRows.for_run(settings, folder / "node", log)
        self.history = history = open_peer_ledger(
            job, planned, folder, roster, self.key, Path(settings.key), log
        )
        assert history.start.roster is not None, "a peer has a roster"
        self._plan, self._store = protocol.plan_of(job, history, rule), MemberStore(folder / "node")
        from fedrobust.runtimes.node.worker import Worker  # transformers takes seconds to import

        self._worker = (make or Worker)(settings, self.key, rows, self._store, log)
        self._worker.progress = progress
        first = history.start.roster.latest
        secret = self.key.signer.sign("draws", history.start.run)
        journal = Journal(
            history, self.key.name, own.index(self.key.signer.public), self.key.signer
        )
        config = PeerConfig(
            rule,
            Topology(job.gossip, secret),
            job.schedule.deadline,
            job.defence,
        )
        self.peer = Peer(journal, Directory(first.keys(), first.number), config, time.monotonic())
        self._journal, self._audited = journal, bool(job.defence.auditors)
        self._failure: FedrobustError | None = None
        self._told = len(history.rounds), len(history.enrolments), len(self.peer.membership.proofs)
        self._finished = time.monotonic() if history.finish else None
        self.read_roster()
        if history.finish:
            write_outputs(history)

    def close(self) -> None:
        self._store.close()

    def read_roster(self) -> None:
        """The file may be behind, since later versions also come by gossip."""
        roster, known = read_roster(Path(self._settings.roster)), self.history.roster
        try:
            if known and roster.latest.number < known.latest.number:
                known.after(roster)
            elif not self.peer.agreement.done:
                self.peer.membership.enrol(roster)
        except RefusedError as refusal:
            raise InputError(
                f"{self._settings.roster} cannot be used: {refusal}. Get the latest."
            ) from None

    def receive(self, name: str, message: Message) -> None:
        try:
            self.peer.receive(name, message, time.monotonic())
        except RefusedError:
            raise
        except FedrobustError as error:
            self._failure = error  # such as a full disk, which must stop the peer and not one link

    def advance(self) -> list[tuple[str, Message]]:
        """Returns what is to be sent."""
        peer, name = self.peer, self.key.name
        if self._failure:
            raise self._failure
        evicted, keys = name in peer.membership.proofs, peer.membership.directory.keys
        if evicted or self.key.signer.public not in keys.get(name, ()):
            cause = "evicted for equivocation" if evicted else "taken off the roster"
            raise InputError(f"This node has been {cause}. Ask the others why.")
        peer.tick(time.monotonic())
        if len(self.history.rounds) > self._told[0]:
            self._prune()
        self._tell()
        outbox, peer.anti_entropy.outbox = peer.anti_entropy.outbox, []
        return outbox

    def train(self, task: Task) -> tuple[bytes, Metrics | None]:
        report, frame = self._answer(task, "train")
        return unframe(frame, [self.key.signer.public])[1], _metrics(report)

    def judge(self, request: ReviewRequest) -> Verdict:
        return self._worker.judge(self._plan, request)

    def finish(self) -> None:
        history, task = self.history, self.peer.task_at(self.history.start.rounds + 1)
        metrics = _metrics(self._answer(task, "evaluate")[0]) or Metrics()
        self._journal.keep(Finish(metrics=metrics, answers=[], adapter=adapter_hashes(history)))
        write_outputs(history)
        self._log(
            "agreed", f"A quorum has signed the adapter {history.model[:16]}.", model=history.model
        )
        self._finished = time.monotonic()

    def write_personal(self) -> None:
        """Write ``personal/``, once there is an agreed adapter."""
        store = self.history.store
        if is_personal_due(self._settings, self._rows, self._store.state, store.folder):
            self._worker.write_personal(
                self._plan, decode(store.get(self.history.model)), store.folder
            )

    def is_over(self, now: float, *, sending: bool) -> bool:
        """A peer that only dials out does not stay for those that it cannot dial."""
        own, peer = self._settings, self.peer
        reached = [name for name in peer.step.neighbours if own.listen or name in own.peers]
        patience = own.linger + sending * peer.config.deadline
        return self._finished is not None and (
            peer.anti_entropy.finished.issuperset(reached) or now - self._finished > patience
        )

    def publish(
        self, linked: Collection[str], transfers: Mapping[str, object], turned_away: dict[str, int]
    ) -> None:
        peer = self.peer
        neighbours = [
            {
                "organisation": n,
                "linked": n in linked,
                "step": peer.buffer.step_of(n) or None,
                "transfer": transfers.get(n),
            }
            for n in peer.step.neighbours
        ]
        waiting = "training" if peer.step.trained is None else "waiting for neighbours"
        state = {
            "phase": "done" if peer.agreement.done else "agreeing" if peer.closing else waiting,
            "step": peer.step.number,
            "roster_version": peer.membership.directory.version,
            "neighbours": neighbours,
            "turned_away": turned_away,
        }
        status.write_status(self.history.store.folder, state)

    def _prune(self) -> None:
        held = self.peer.buffer.held
        in_use = [each.payload for each in held.values()] + [held[self.key.name].base]
        retention.prune(
            self.history, self.key.signer, self._settings.keep, in_use, audited=self._audited
        )

    def _answer(self, task: Task, kind: protocol.Kind) -> tuple[protocol.Report, bytes]:
        return protocol.open_reply(self._worker.perform(kind, self._plan, task))

    def _tell(self) -> None:
        history, (merges, versions, proofs) = self.history, self._told
        for each in history.rounds[merges:]:
            message = each.kept or f"Merged {len(each.updates)} updates."
            done = f"{each.rounds_done} of {history.start.rounds} steps are done."
            self._log("merged", f"{message} {done}", step=each.rounds_done, weights=each.weights)
        for number in (version.number for _, version in history.enrolments[versions:]):
            self._log("roster", f"Version {number} of the roster is in force.", version=number)
        for name in list(self.peer.membership.proofs)[proofs:]:
            message = f"{name} signed two things in one place, and is evicted."
            self._log("evicted", message, organisation=name)
        self._told = len(history.rounds), len(history.enrolments), len(self.peer.membership.proofs)


def _metrics(report: protocol.Report) -> Metrics | None:
    return Metrics(**report.figures.model_dump()) if report.figures else None
