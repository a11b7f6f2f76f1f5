"""``Worker``: a member's answer to each kind of task. It opens no socket.

A node calls ``answer`` with each task from its coordinator. A gossip peer makes its own tasks, and
calls ``perform`` and ``judge``. After the run, both call ``write_personal``.

The training, reviewing and distilling themselves are ``MemberSession``'s, as in a simulation. The
worker adds what only a real member needs: its limits, its accounts and its files.
"""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from fedrobust.errors import InputError
from fedrobust.identity.keyring import NodeKey
from fedrobust.ledger.records import Verdict
from fedrobust.ledger.verification import ADAPTER
from fedrobust.lora.state_dicts import Tensors, decode
from fedrobust.member.carried import CARRIED
from fedrobust.member.checkpoints import CHECKPOINTS, Checkpoints
from fedrobust.member.choice import explain_choice
from fedrobust.member.session import OwnTrainer
from fedrobust.member.tasks import LastUpdate, Task
from fedrobust.member.teacher import Teacher
from fedrobust.progress import Log, Progress, silent
from fedrobust.review.messages import ReviewRequest, sign_verdict
from fedrobust.review.roles import offered_roles
from fedrobust.runtimes import protocol
from fedrobust.runtimes.node import limits
from fedrobust.runtimes.node.accounting import Accounting
from fedrobust.runtimes.node.adapters import write_personal_adapter, write_shared_adapter
from fedrobust.runtimes.node.earlier import load_earlier
from fedrobust.runtimes.node.last_reply import read_last_reply, write_last_reply
from fedrobust.runtimes.node.personal import replacing_personal, teaching_hashes
from fedrobust.runtimes.node.rows import MemberRows
from fedrobust.runtimes.node.scoring import HeldOutScorer
from fedrobust.runtimes.node.session import SessionBuilder, load_learner
from fedrobust.runtimes.node.settings import NodeFile
from fedrobust.runtimes.node.store import MemberStore
from fedrobust.runtimes.node.workload import log_shortfall, log_workload
from fedrobust.runtimes.protocol import DeclinedError, Plan, Report, TaskHeader
from fedrobust.screening import signatures
from fedrobust.training import devices
from fedrobust.training.privacy import whole_updates
from fedrobust.training.privacy.budget import Budget, require_accountant
from fedrobust.training.revisions import revision_of


class Worker:
    """Does a member's tasks, within the limits of its policy and its privacy budget.

    The first task loads the model, and sets ``learner`` and ``member``. They stay loaded for as
    long as the plan stays the same. ``second_server`` is that server's key in the member's roster.
    """

    def __init__(
        self,
        settings: NodeFile,
        key: NodeKey,
        rows: MemberRows,
        store: MemberStore,
        log: Log,
        own_trainer: OwnTrainer | None = None,
        second_server: str | None = None,
    ) -> None:
        if own_trainer and settings.privacy.epsilon:
            raise InputError(
                "privacy.epsilon holds only for fedrobust's own trainer. Leave one of them out."
            )
        self._own_trainer = own_trainer
        self._second_server = second_server
        self._settings = settings
        self._key = key
        self._rows = rows
        self._store = store
        self._log = log
        self.progress: Progress = silent
        self._devices = devices.named(settings.model.device)
        self.revision = revision_of(settings.model.name, settings.model.revision)
        if settings.privacy.is_on:
            require_accountant("privacy.clip" if settings.privacy.clip else "privacy.epsilon")

        self._accounting = Accounting(settings, key.name, store, log)
        self._accounting.require_budget_left()
        self._roles = offered_roles(settings.policy.roles, uses_dp=settings.privacy.is_on)
        self._report = Report(roles=self._roles, private=not settings.policy.share_updates)
        self._plan: Plan | None = None
        """The plan that the model has been loaded for."""

    def answer(self, header: TaskHeader, body: bytes) -> bytes:
        """Return the reply to a coordinator's task."""
        plan = header.plan
        if header.kind != "review":
            return self.perform(header.kind, plan, header.task(body))
        request = ReviewRequest.from_bytes(body)
        with self._prepared_for(plan, header.task(request.merge)):
            verdict = self.judge(plan, request)
        signed_verdict = sign_verdict(verdict, request, plan.run, self._key.name, self._key.signer)
        return protocol.encode_reply(self._report, signed_verdict)

    def perform(self, kind: protocol.Kind, plan: Plan, task: Task) -> bytes:
        """Return the reply to any task but a review."""
        with self._prepared_for(plan, task):
            if kind == "screen":  # the rows were screened when the model was loaded
                return protocol.encode_reply(self._report, signatures.encode(self._rows.claims))
            if kind == "evaluate":
                return protocol.encode_reply(self._report_with_score(task))
            if kind == "done":
                write_shared_adapter(self._store.folder / ADAPTER, self.member, plan, task.start)
                self._store.update(finished=True, plan=plan)
                shutil.rmtree(self._store.folder / CARRIED, ignore_errors=True)
                if "trainer" in self._roles:
                    log_shortfall(self.member, self._store.state.updates, self._log)
                return protocol.encode_reply(Report())
            return self._repeated_reply(task) or self._new_training_reply(plan, task)

    def update(self, task: Task) -> bytes:
        """Train, and return the signed update. A rehearsal's attacker overrides this."""
        return self.member.answer(task, self._momentum_memory(), self.train(task))

    def train(self, task: Task) -> Tensors:
        """Return the task's adapter after training, with any noise that privacy calls for."""
        budget = self._dp_budget
        if budget:
            used_before = budget.used
            trained = self.member.train(task)
            self._accounting.log_spent(budget.used, has_run_out=budget.used == used_before)
        else:
            trained = self.member.train(task)
        self._log_rollouts(model_version=task.round - 1)

        privacy = self._settings.privacy
        if privacy.clip:
            return whole_updates.clip_and_add_noise(
                task.start, trained, privacy.clip, privacy.noise
            )
        return trained

    def judge(self, plan: Plan, request: ReviewRequest) -> Verdict:
        """Review a merge, or search it for a backdoor. Without that role, find nothing."""
        if self._plan != plan:
            self._load(plan, decode(request.merge))
        is_search = request.stage == "search"
        role = "auditor" if is_search else "reviewer"
        if role not in self._roles:
            return Verdict()
        verb = "Searching" if is_search else "Reviewing"
        self._log("reviewing", f"{verb} merge {request.number}.")
        budget = min(request.budget, self._settings.policy.max_audit_budget)
        seed = self.member.training.seed + request.number
        return self.member.review(replace(request, budget=budget), seed)

    def write_personal(
        self, plan: Plan, shared: Tensors, folder: Path, goes_on_from: Path | None = None
    ) -> None:
        """Do the member's work at home, and write the adapter that it keeps to ``personal/``.

        ``goes_on_from`` is the folder of an earlier run, whose personal adapter it trains further.
        """
        with limits.declining_if_out_of_memory():
            if self._plan != plan:
                self._load(plan, shared)
            self._log("choosing", "Training this member's own adapter.")
            earlier = load_earlier(goes_on_from, self.learner, self._log)
            home = self.member.at_home(Checkpoints(folder / CHECKPOINTS), self.progress, earlier)
            shared = self.member.own_version(shared) or shared
            teacher = Teacher(self.learner, {**self.member.training.frozen, **shared})
            choice, adapter = home.keep(teacher, distils=self._settings.defence.distil is not False)

        home.memory_after(teacher, choice).write(folder)
        with replacing_personal(folder, self._log) as staged:
            write_personal_adapter(
                staged,
                self.member,
                plan,
                adapter,
                choice,
                uses_privacy=self._settings.privacy.is_on,
            )
        self._store.update(taught_by=teaching_hashes(self._rows))
        for reason, count in choice.flagged.items():
            self._log("flagged", f"Left out {count} of the shared adapter's answers: {reason}.")
        metric = self.member.data.metric
        self._log("kept", explain_choice(choice), metric=metric, **choice.model_dump())

    @contextmanager
    def _prepared_for(self, plan: Plan, task: Task) -> Iterator[None]:
        """Check a task against the node's limits, and have the model ready to do it."""
        limits.require_same_model(self._settings, self.revision, plan)
        limits.require_within_policy(self._settings, plan, task)
        limits.require_usable_method(self._settings, plan, has_own_trainer=bool(self._own_trainer))
        with limits.declining_if_out_of_memory():
            if self._plan != plan:
                self._load(plan, task.start)
            if not self.learner.fits({**task.start, **self.member.training.frozen}):
                message = "The coordinator's adapter does not fit this model. Check model.name."
                raise DeclinedError("model", message)
            yield

    def _load(self, plan: Plan, adapter: Tensors) -> None:
        """Load the model, and set the member up for ``plan``."""
        device_names = ", ".join(str(device) for device in self._devices)
        self._log("loading", f"Loading {self._settings.model.name} on {device_names}.")
        self.learner = load_learner(self._settings, plan, self._rows, adapter, self._store.folder)
        self.learner.progress = self.progress
        builder = SessionBuilder(
            self._settings,
            self._key,
            self._rows,
            self._store,
            self._accounting,
            self._log,
            self._own_trainer,
            self._second_server,
        )
        self.member, self._rollout_worker = builder.build(plan, self.learner)
        self._scorer = HeldOutScorer(self.member, self._rollout_worker, self._log)
        self._plan = plan
        if "trainer" in self._roles and not (self._store.state.finished or self._own_trainer):
            log_workload(self.member, self._log)

    @property
    def _dp_budget(self) -> Budget | None:
        return self.member.dp_training.budget if self.member.dp_training else None

    def _repeated_reply(self, task: Task) -> bytes | None:
        """Return the stored reply, if this task has been answered before."""
        last = read_last_reply(self._store.folder, self._key.signer.public)
        return last.frame if last and last.answers(task) else None

    def _new_training_reply(self, plan: Plan, task: Task) -> bytes:
        report = self._report_with_score(task)
        if "trainer" not in self._settings.policy.roles:
            return protocol.encode_reply(report)
        self._accounting.count_update(plan.run, self._rows, self._dp_budget)
        reply = protocol.encode_reply(report, self.update(task))
        write_last_reply(self._store.folder, task, reply)
        return reply

    def _report_with_score(self, task: Task) -> Report:
        """Score the task's adapter. The report holds the score only if the member shares it."""
        figures = self._scorer.score(task)
        if not self._settings.shares_figures:
            return self._report
        return self._report.model_copy(update={"figures": figures})

    def _momentum_memory(self) -> LastUpdate | None:
        """Return the previous update, if the plan uses momentum."""
        if not self.member.training.settings.momentum:
            return None
        last = read_last_reply(self._store.folder, self._key.signer.public)
        return LastUpdate(last.start, last.payload) if last else None

    def _log_rollouts(self, model_version: int) -> None:
        """Log how an agent's episodes with that version of the model went."""
        if self._rollout_worker is None:
            return
        episodes = self._rollout_worker.store.read(model_version)
        if episodes:
            successes = sum(episode.success for episode in episodes)
            message = f"{successes} of {len(episodes)} episodes succeeded."
            self._log("rollouts", message, episodes=len(episodes), successes=successes)
