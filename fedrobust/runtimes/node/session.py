"""Set a member up for a run: load its model, and put its ``MemberSession`` together.

This waits for the first task, since it needs the coordinator's plan as well as the member's file.
"""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fedrobust import files, seeds
from fedrobust.agents.tasks import TaskSampler
from fedrobust.agents.worker import TRAJECTORIES_FOLDER, RolloutWorker
from fedrobust.data.holdouts import split_validation
from fedrobust.data.samples import Sample
from fedrobust.data.tokens import template_notes
from fedrobust.identity.keyring import NodeKey
from fedrobust.lora.folder import WEIGHTS
from fedrobust.lora.publishing import exact_config, folder_files
from fedrobust.lora.state_dicts import Tensors
from fedrobust.member.carried import CARRIED, Carried
from fedrobust.member.data import MemberData, should_screen
from fedrobust.member.methods import METHOD_STATE, MemberMethod, method_for
from fedrobust.member.own_trainer import require_screened
from fedrobust.member.session import MemberSession, OwnTrainer
from fedrobust.progress import Log
from fedrobust.runtimes.node.accounting import Accounting
from fedrobust.runtimes.node.rows import MemberRows
from fedrobust.runtimes.node.settings import NodeFile
from fedrobust.runtimes.node.store import MemberStore
from fedrobust.runtimes.protocol import Plan
from fedrobust.training.learner import Learner
from fedrobust.training.local import LocalTraining
from fedrobust.training.metrics import metric_for
from fedrobust.training.objectives import objective_notes
from fedrobust.training.planning import max_length_for
from fedrobust.training.privacy.dp_sgd import PrivateTraining
from fedrobust.training.settings import ModelSettings

_FIRST_ADAPTER = "start"


def load_learner(
    settings: NodeFile, plan: Plan, rows: MemberRows, adapter: Tensors, folder: Path
) -> Learner:
    """Load the member's base model, with LoRA as the plan asks.

    A run that starts from an existing adapter has that adapter's modules and ranks. The node takes
    them from the first ``adapter`` that it is sent, which it keeps in its ``folder``.
    """
    adapter_path = None
    if plan.from_adapter:
        first_adapter = folder / _FIRST_ADAPTER
        if not (first_adapter / WEIGHTS).exists():
            config = exact_config(adapter, plan.lora.scale, settings.model.name)
            files.write_all(first_adapter, folder_files(config, adapter))
        adapter_path = str(first_adapter)
    model_keys: dict[str, Any] = settings.model.model_dump(exclude={"checkpointing"})
    model = ModelSettings(**model_keys, adapter=adapter_path, max_length=plan.max_length)
    # Under DP-SGD, one long row must not change how the others are trained.
    if plan.may_lengthen and not settings.privacy.epsilon:
        own_rows = [*rows.train, *rows.test, *rows.validation, *rows.unanswered]
        needed = max_length_for(model, own_rows, plan.train.batch_size)
        max_length = max(plan.max_length, min(needed, settings.policy.max_length))
        model = model.model_copy(update={"max_length": max_length})
    return Learner(model, plan.lora)


@dataclass(frozen=True)
class SessionBuilder:
    """What a node has before its first task. ``build`` adds the plan and the loaded model."""

    settings: NodeFile
    key: NodeKey
    rows: MemberRows
    store: MemberStore
    accounting: Accounting
    log: Log
    own_trainer: OwnTrainer | None = None
    second_server: str | None = None

    def build(self, plan: Plan, learner: Learner) -> tuple[MemberSession, RolloutWorker | None]:
        """Return the member's session, and its rollout worker if it trains an agent."""
        settings, rows = self.settings, self.rows
        frozen = learner.frozen(plan.seed)
        seed = seeds.derive(self.key.secret, plan.run)

        train_rows = self._screened_rows(plan, learner)
        validation_rows = rows.validation
        if not validation_rows and self._holds_out_validation():
            train_rows, validation_rows = split_validation(train_rows, rows.reading)

        rollout_worker = None
        expert_rows = []  # the episodes of the environments' scripted solvers
        if rows.environments:
            agent = settings.agent.suited_to(rows.environments)
            sampler = TaskSampler(rows.environments, agent, plan.max_length, seed)
            folder = self.store.folder / TRAJECTORIES_FOLDER
            rollout_worker = RolloutWorker(learner, sampler, folder, seed, repeatable=False)
            expert_rows = sampler.seed_rows()

        train = plan.train
        if settings.model.checkpointing:
            train = train.model_copy(update={"checkpointing": True})
        all_rows = [*expert_rows, *train_rows]
        training = LocalTraining(learner, all_rows, train, plan.rounds, seed, frozen)
        for note in objective_notes(train.objective, training.samples):
            self.log("data", note)
        for note in template_notes(training.batches.left_out):
            self.log("data", note)
        if windowed := training.batches.windowed_count:
            limit = f"{learner.max_length:,} tokens"
            self.log("data", f"{windowed:,} row(s) are over {limit}, and are cut into windows.")

        if settings.data.test:
            rows_for_metric = rows.test
        elif train_rows:
            rows_for_metric = train_rows
        else:
            rows_for_metric = expert_rows
        data = MemberData(
            train=train_rows,
            validation=validation_rows if settings.defence.keeps_best else (),
            test=rows.test,
            traffic=rows.unanswered,
            checked=rows.checked,
            metric=metric_for(settings.evaluation.metric, rows_for_metric),
            allowed=rows.allowed,
        )
        private_training = None
        if settings.privacy.epsilon:
            account = self.accounting.account
            private_training = PrivateTraining(training, settings.privacy, account, plan.run)
        method = None
        if train.method:
            state = Carried(self.store.folder / METHOD_STATE)
            method = MemberMethod(method_for(train.method, from_files=False), state)
        session = MemberSession(
            self.key.name,
            self.key.signer,
            training,
            data,
            rollout_worker,
            private_training,
            rolls_out="rollout" in settings.policy.roles,
            carried=Carried(self.store.folder / CARRIED),
            own_trainer=self.own_trainer,
            method=method,
            second_server=self.second_server,
        )
        return session, rollout_worker

    def _screened_rows(self, plan: Plan, learner: Learner) -> list[Sample]:
        """Return the training rows, screened if the member or the coordinator asks for that."""
        settings, rows = self.settings, self.rows
        uses_dp = bool(settings.privacy.epsilon)
        if plan.screen and uses_dp:
            self.log("data", "The coordinator asks for screening, which privacy.epsilon forbids.")
            return rows.train
        member_screens = should_screen(settings.data.screen, has_own_files=True, uses_dp=uses_dp)
        if not rows.train or not (plan.screen or member_screens):
            return rows.train
        shares = settings.policy.share_signatures and not settings.privacy.clip
        kept = rows.screen(self.key.name, learner, plan.signatures, shares_signatures=shares)
        if self.own_trainer and not self.store.state.finished:
            file_rows = rows.contents["data.train"].rows
            flagged_rows = len(rows.train) - len(kept)
            require_screened(self.own_trainer, str(settings.data.train), file_rows, flagged_rows)
        return kept

    def _holds_out_validation(self) -> bool:
        """Whether to set training rows aside for validation.

        This is decided once and stored, since a row that has been trained on cannot validate.
        """
        state = self.store.state
        if state.validates is None:
            wanted = self.settings.defence.keeps_best and not self.rows.environments
            self.store.update(validates=wanted and not state.updates)
        return bool(self.store.state.validates)
