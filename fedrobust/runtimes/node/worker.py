"""A node's work: its rows, its model, which stays loaded, and its answer to each task."""

import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from statistics import fmean
from typing import Any

from fedrobust import files, seeds
from fedrobust.agents.tasks import TaskSampler
from fedrobust.agents.worker import TRAJECTORIES, RolloutWorker
from fedrobust.data.holdouts import split_validation
from fedrobust.data.samples import Sample
from fedrobust.data.tokens import template_notes
from fedrobust.errors import RefusedError, quote
from fedrobust.federation import model_cards as cards
from fedrobust.identity.keyring import NodeKey
from fedrobust.identity.signing import unframe
from fedrobust.ledger.records import Verdict
from fedrobust.ledger.verification import ADAPTER
from fedrobust.lora.folder import WEIGHTS
from fedrobust.lora.publishing import exact_config, folder_files
from fedrobust.lora.state_dicts import Tensors, decode, factor_pairs
from fedrobust.member.checkpoints import CHECKPOINTS, Checkpoints
from fedrobust.member.choice import explanation
from fedrobust.member.data import MemberData, screens
from fedrobust.member.session import MemberSession
from fedrobust.member.tasks import Memory, Task
from fedrobust.member.teacher import Teacher
from fedrobust.progress import Log, Progress, silent
from fedrobust.review.messages import ReviewRequest, sealed
from fedrobust.review.roles import offered
from fedrobust.runtimes import protocol
from fedrobust.runtimes.node.personal import replacing_personal, teaching_files
from fedrobust.runtimes.node.privacy import open_account, require_budget, spend_release
from fedrobust.runtimes.node.rows import OwnRows
from fedrobust.runtimes.node.settings import NodeFile
from fedrobust.runtimes.node.store import MemberStore
from fedrobust.runtimes.protocol import DeclinedError, EvalMetrics, Plan, Report, TaskHeader
from fedrobust.screening import signatures
from fedrobust.training import devices
from fedrobust.training.evaluation import Evaluator, Score
from fedrobust.training.learner import Learner
from fedrobust.training.local import LocalTraining
from fedrobust.training.metrics import metric_for
from fedrobust.training.objectives import objective_notes
from fedrobust.training.privacy import whole_updates
from fedrobust.training.privacy.budget import require_accountant
from fedrobust.training.privacy.dp_sgd import PrivateTraining
from fedrobust.training.revisions import revision_of
from fedrobust.training.settings import ModelSettings


class Worker:
    """A ``MemberSession``, within the limits of its node's policy and privacy budget."""

    def __init__(
        self, settings: NodeFile, key: NodeKey, rows: OwnRows, store: MemberStore, log: Log
    ) -> None:
        self._settings, self._key, self._rows = settings, key, rows
        self._store, self._log = store, log
        self.device = ", ".join(map(str, devices.named(settings.model.device)))
        self.revision = revision_of(settings.model.name, settings.model.revision)
        if private := settings.privacy.is_on:
            require_accountant("privacy.clip" if settings.privacy.clip else "privacy.epsilon")
        self._roles = offered(settings.policy.roles, private=private)
        self._report = Report(roles=self._roles, private=not settings.policy.share_updates)
        self._plan: Plan | None = None
        self._rollout_worker: RolloutWorker | None = None
        self.progress: Progress = silent

    def answer(self, header: TaskHeader, body: bytes) -> bytes:
        if header.kind != "review":
            return self.perform(header.kind, header.plan, header.task(body))
        request, key = ReviewRequest.from_bytes(body), self._key
        with self._prepared(header.plan, header.task(request.merge)):
            verdict = self.judge(header.plan, request)
        signed = sealed(verdict, request, header.plan.run, key.name, key.signer)
        return protocol.reply(self._report, signed)

    def perform(self, kind: protocol.Kind, plan: Plan, task: Task) -> bytes:
        """The reply to any task but a review."""
        with self._prepared(plan, task):
            if kind == "train" and (stored := self._stored_reply(task)):
                return stored
            if kind == "done":
                self._save(plan, task.start, self._store.folder / ADAPTER, cards.SHARED, {})
                self._store.update(finished=True, plan=plan)
                return protocol.reply(Report())
            if kind == "screen":
                return protocol.reply(self._report, signatures.encode(self._rows.claims))
            report = self._report.model_copy(update={"figures": self._figures(task)})
            if kind == "evaluate" or "trainer" not in self._settings.policy.roles:
                return protocol.reply(report)
            self._spend(plan.run)
            self._store.keep(task.model, reply := protocol.reply(report, self.update(task)))
        return reply

    def update(self, task: Task) -> bytes:
        """The signed update."""
        return self.member.answer(task, self._memory(), self.train(task))

    def judge(self, plan: Plan, request: ReviewRequest) -> Verdict:
        if self._plan != plan:
            self._prepare(plan, decode(request.merge))
        policy, searching = self._settings.policy, request.stage == "search"
        if ("auditor" if searching else "reviewer") not in self._roles:
            return Verdict()
        verb = "Searching" if searching else "Reviewing"
        self._log("reviewing", f"{verb} merge {request.number}.")
        bounded = replace(request, budget=min(request.budget, policy.max_audit_budget))
        return self.member.review(bounded, self.member.training.seed + request.number)

    def write_personal(self, plan: Plan, shared: Tensors, folder: Path) -> None:
        """Do the member's work at home, and write the result to ``folder/personal``."""
        with _declining_without_memory():
            if self._plan != plan:
                self._prepare(plan, shared)
            self._log("choosing", "Training this member's own adapter.")
            home = self.member.at_home(Checkpoints(folder / CHECKPOINTS), self.progress)
            teacher = Teacher(self.learner, {**self._frozen, **shared})
            choice, adapter = home.keep(teacher, distils=self._settings.defence.distil is not False)
        metric = self.member.data.metric
        about = cards.personal_about(self._key.name, choice.kept)
        facts = cards.choice_facts(choice, metric)
        if self._settings.privacy.is_on:
            facts |= cards.NOT_PRIVATE
        with replacing_personal(folder, self._log) as staged:
            self._save(plan, adapter, staged, about, facts)
        self._store.update(taught_by=teaching_files(self._rows))
        for reason, count in choice.flagged.items():
            self._log("flagged", f"Left out {count} of the shared adapter's answers: {reason}.")
        self._log("kept", explanation(choice), metric=metric, **choice.model_dump())

    def _prepare(self, plan: Plan, start: Tensors) -> None:
        own, adapter = self._settings.model, None
        self._log("loading", f"Loading {own.name} on {self.device}.")
        if plan.from_adapter:  # its modules and ranks are those of the first adapter that was sent
            adapter = str(first_sent := self._store.folder / "start")
            if not (first_sent / WEIGHTS).exists():
                config = exact_config(start, plan.lora.scale, own.name)
                files.write_all(first_sent, folder_files(config, start))
        shared: dict[str, Any] = own.model_dump(exclude={"checkpointing"})
        model = ModelSettings(**shared, adapter=adapter, max_length=plan.max_length)
        self.learner = learner = Learner(model, plan.lora)
        learner.progress = self.progress
        self._frozen = learner.frozen(plan.seed)
        self.member = self._session(plan)
        self._plan = plan
        vars(self).pop("_evaluator", None)

    def _session(self, plan: Plan) -> MemberSession:
        settings, learner, own = self._settings, self.learner, self._rows
        seed = seeds.derive(self._key.secret, plan.run)
        rows, validation = self._screened(own.train, plan), own.validation
        if not validation and self._holds_out_validation():
            rows, validation = split_validation(rows, own.reading)
        experts = []
        if own.environments:
            sampler = TaskSampler(own.environments, settings.agent, plan.max_length, seed)
            folder = self._store.folder / TRAJECTORIES
            self._rollout_worker = RolloutWorker(learner, sampler, folder, seed, repeatable=False)
            experts = sampler.seed_rows()
        train = plan.train
        if settings.model.checkpointing:
            train = train.model_copy(update={"checkpointing": True})
        training = LocalTraining(learner, [*experts, *rows], train, plan.rounds, seed, self._frozen)
        for note in objective_notes(train.objective, training.samples):
            self._log("data", note)
        for note in template_notes(training.batches.left_out):
            self._log("data", note)
        data = MemberData(
            train=rows,
            validation=validation if settings.defence.keep_best else (),
            test=own.test,
            traffic=own.unanswered,
            checked=own.checked,
            metric=metric_for(
                settings.evaluation.metric, own.test if settings.data.test else rows or experts
            ),
            allowed=own.allowed,
        )
        return MemberSession(
            self._key.name,
            self._key.signer,
            training,
            data,
            self._rollout_worker,
            self._private(plan, training),
            rolls_out="rollout" in settings.policy.roles,
        )

    def _screened(self, rows: list[Sample], plan: Plan) -> list[Sample]:
        settings, uses_dp = self._settings, bool(self._settings.privacy.epsilon)
        if plan.screen and uses_dp:
            self._log("data", "The coordinator asks for screening, which privacy.epsilon forbids.")
            return rows
        wanted = plan.screen or screens(settings.data.screen, has_own_files=True, uses_dp=uses_dp)
        if not (wanted and rows):
            return rows
        shares = settings.policy.share_signatures and not settings.privacy.clip
        return self._rows.screened(
            self._key.name, rows, self.learner, plan.signatures, shares=shares
        )

    def _private(self, plan: Plan, training: LocalTraining) -> PrivateTraining | None:
        own = self._settings.privacy
        return PrivateTraining(training, own, self._account, plan.run) if own.epsilon else None

    @cached_property
    def _account(self) -> Path:
        return open_account(self._settings, self._key.name, self._store.folder)

    def _holds_out_validation(self) -> bool:
        """It is decided once, since a row that has been trained on cannot validate."""
        state = self._store.state
        if state.validates is None:
            wanted = self._settings.defence.keep_best and not self._rows.environments
            self._store.update(validates=wanted and not state.updates)
        return bool(self._store.state.validates)

    @contextmanager
    def _prepared(self, plan: Plan, task: Task) -> Iterator[None]:
        require_allowed(self._settings, self.revision, plan, task)
        with _declining_without_memory():
            if self._plan != plan:
                self._prepare(plan, task.start)
            if not self.learner.fits({**task.start, **self._frozen}):
                message = "The coordinator's adapter does not fit this model. Check model.name."
                raise DeclinedError("model", message)
            yield

    def train(self, task: Task) -> Tensors:
        own = self._settings.privacy
        budget = self.member.private and self.member.private.budget
        before, trained = budget and budget.used, self.member.train(task)
        if budget:
            idle = " The budget has run out, so this update and later ones change nothing."
            self._log_spent(budget.used, idle if budget.used == before else "")
        done = self._rollout_worker.store.read(task.round - 1) if self._rollout_worker else []
        if done:
            successes = sum(each.success for each in done)
            message = f"{successes} of {len(done)} episodes succeeded."
            self._log("rollouts", message, episodes=len(done), successes=successes)
        return (
            whole_updates.noised(task.start, trained, own.clip, own.noise) if own.clip else trained
        )

    def _log_spent(self, epsilon: float, more: str = "") -> None:
        delta = self._settings.privacy.delta
        message = f"Spent so far: ε = {epsilon:.3g} at δ = {delta:g}.{more}"
        self._log("privacy", message, epsilon=str(epsilon), delta=delta)

    @cached_property
    def _evaluator(self) -> Evaluator:
        return Evaluator(self.learner, self._rows.test, self.member.training.settings.batch_size)

    def _figures(self, task: Task) -> EvalMetrics | None:
        worker = self._rollout_worker
        if not (worker or self._rows.test):
            return None
        adapter = {**self._frozen, **task.start}
        score = self._evaluator.score(adapter) if self._rows.test else Score(None, 0)
        result = "matches {:.0%} of the held-out rows"
        if worker:
            score = replace(score, accuracy=fmean(worker.successes(adapter)))
            result = "solves {:.0%} of the held-out tasks"
        version, shown, agreed = task.round - 1, score.accuracy, score.preference_accuracy
        if agreed is not None:
            result, shown = "agrees with {:.0%} of the held-out preferences", agreed
        figures = EvalMetrics(loss=score.loss, accuracy=score.accuracy, preference_accuracy=agreed)
        message = f"Version {version} {result.format(shown)}."
        recorded = figures.model_dump(exclude={"preference_accuracy"} if agreed is None else None)
        self._log("evaluated", message, version=version, **recorded)
        shared = self._settings.policy.report_figures and not self._settings.privacy.is_on
        return figures if shared else None

    def _spend(self, run: str) -> None:
        """Count an update before it is made, so that a crash can only count too many."""
        state, own = self._store.state, self._settings.privacy
        if self.member.private and state.updates > state.private_updates:
            raise DeclinedError(
                "policy",
                "This node has already sent updates without privacy.epsilon, so no budget holds "
                "for its rows. Leave that key out, or join another run with other rows.",
            )
        if self.member.private:
            require_budget(self.member.private.budget, run)
        if state.updates >= (self._settings.policy.max_updates or math.inf):
            raise DeclinedError("policy", "policy.max_updates is used up. Raise it to go on.")
        level = own.noise if own.clip else 0.0
        releases = state.releases | {level: state.releases.get(level, 0) + 1}
        if own.clip:
            self._log_spent(spend_release(self._settings, self._account, run, releases))
        self._store.update(
            updates=state.updates + 1,
            releases=releases,
            private_updates=state.private_updates + bool(own.epsilon),
            reading=self._rows.reading,
            contents=self._rows.contents,
        )

    def _stored_reply(self, task: Task) -> bytes | None:
        """A task that comes again, after a crash on either side, gets the same answer."""
        if (last := self._store.last()) and (opened := self._opened(last[1])):
            return last[1] if opened[0] == (task.round, task.base) else None
        return None

    def _memory(self) -> Memory | None:
        last = self._store.last() if self.member.training.settings.momentum else None
        opened = last and self._opened(last[1])
        return Memory(last[0], opened[1]) if last and opened else None

    def _opened(self, reply: bytes) -> tuple[tuple[int, str], bytes] | None:
        try:
            envelope, payload = unframe(protocol.open_reply(reply)[1], [self._key.signer.public])
        except RefusedError:  # it was signed with a key that has since been replaced
            return None
        return (envelope.sequence, envelope.base), payload

    def _save(
        self, plan: Plan, adapter: Tensors, folder: Path, about: str, facts: Mapping[str, object]
    ) -> None:
        config = self.learner.peft_config()
        known = cards.training_facts(plan.run, plan.rounds, plan.train.model_dump())
        known["Training"] = f"{known['Training']}{cards.IN_A_DEPLOYMENT}"
        if self.member.private:
            budget = self.member.private.budget
            steps = sum(spending.steps for spending in budget.spent if spending.run == plan.run)
            known |= cards.private_facts(plan.rounds, steps, budget.used, budget.delta)
        cards.write_card(folder, cards.card(config, about, {**known, **facts}))
        template = self.learner.template()
        files.write_all(folder, folder_files(config, {**self._frozen, **adapter}, template))


@contextmanager
def _declining_without_memory() -> Iterator[None]:
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        if not isinstance(error, MemoryError) and "memory" not in str(error).lower():
            raise
        raise DeclinedError(
            "memory",
            "This node ran out of memory. Set model.checkpointing or model.four_bit, lower "
            "model.cache_mb, or ask the coordinator for a smaller train.batch_size.",
        ) from None


def require_allowed(settings: NodeFile, revision: str, plan: Plan, task: Task) -> None:
    if plan.revision != revision:
        same = plan.model == settings.model.name
        fix = "model.revision to theirs" if same else "model.name to the same model"
        raise DeclinedError(
            "model",
            f"The coordinator trains {quote(plan.model)} at {quote(plan.revision)}, and this node "
            f"has {quote(settings.model.name)} at {quote(revision)}. Set {fix}.",
        )
    start = task.start
    asked = {
        "max_batches": plan.train.steps * plan.train.accumulation,
        "max_batch_size": plan.train.batch_size,
        "max_length": plan.max_length,
        "max_rank": max([plan.lora.rank, *(len(start[a]) for a in factor_pairs(start))]),
    }
    for key, value in asked.items():
        if value > (limit := getattr(settings.policy, key)):
            raise DeclinedError(
                "policy",
                f"The coordinator asks for {value:,}, and policy.{key} is {limit:,}. Raise it, "
                "or ask the coordinator for less.",
            )
