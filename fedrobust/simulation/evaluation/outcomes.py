"""After the last round: each honest member keeps its own adapter, and every model is scored."""

import shutil
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from statistics import stdev

from scipy import stats

from fedrobust import seeds
from fedrobust.data.sheets import Checked
from fedrobust.federation.outputs import adapter_hashes, write_adapter
from fedrobust.identity.signing import digest
from fedrobust.ledger.history import History
from fedrobust.ledger.records import (
    TASK_SUCCESS,
    OrganisationResult,
    Personal,
    compared_for_gain,
)
from fedrobust.ledger.verification import BASELINES, PERSONAL, folder_name
from fedrobust.lora.state_dicts import Tensors, encode
from fedrobust.member.checkpoints import CHECKPOINTS, Checkpoints
from fedrobust.member.data import MemberData
from fedrobust.member.home import Home
from fedrobust.member.spot_checks import worth_checking
from fedrobust.member.teacher import Teacher, max_answer_tokens, question
from fedrobust.progress import Progress
from fedrobust.simulation.evaluation.evaluator import RunEvaluator
from fedrobust.simulation.members.simulated import SimulatedMembers
from fedrobust.simulation.scenario.setup import Setup
from fedrobust.training.local import train_alone
from fedrobust.training.metrics import metric_for
from fedrobust.training.planning import beta1_for


@dataclass(frozen=True)
class Outcomes:
    """What the run did for each honest organisation. A resumed run goes on from its checkpoints."""

    setup: Setup
    simulated: SimulatedMembers
    evaluator: RunEvaluator
    history: History
    shared: Tensors
    progress: Progress

    def measure(self, names: Sequence[str]) -> tuple[dict[str, OrganisationResult], list[bytes]]:
        """These organisations' results, and their personal adapters."""
        scenario = self.setup.scenario
        baselines = scenario.evaluation.baselines
        results, personal_adapters = {}, []
        for name in names:
            home, personal = self.home(name), None
            models: dict[str, Tensors] = {"base": self.simulated.initial, "shared": self.shared}
            if "alone" in baselines or (scenario.writes_personal and not home.rollout_worker):
                models["alone"] = home.alone()
                self._write_baseline(models["alone"], "alone", folder_name(name))
            if "pooled" in baselines:
                models["pooled"] = self._pooled
            if scenario.writes_personal:
                distils = scenario.defence.distil is not False
                choice, models["personal"] = home.keep(self._teacher, distils=distils)
                adapter = encode(models["personal"])
                hashes, stored = adapter_hashes(self.history, adapter), None
                if self.simulated.private:  # the ledger is for sharing, and these have no noise
                    folder = self.history.store.folder / PERSONAL / folder_name(name)
                    write_adapter(self.history, adapter, folder)
                else:
                    stored = digest(adapter)
                    personal_adapters.append(adapter)
                personal = Personal(**choice.model_dump(), model=stored, files=hashes)
            result = self._scored(name, models, home)
            results[name] = result.model_copy(update={"personal": personal})
        return results, personal_adapters

    def delete_checkpoints(self) -> None:
        """Call this once the ledger has the results."""
        shutil.rmtree(self._checkpoints.folder, ignore_errors=True)

    @property
    def _checkpoints(self) -> Checkpoints:
        return Checkpoints(self.history.store.folder / CHECKPOINTS)

    @cached_property
    def _teacher(self) -> Teacher:
        """Members share it, so traffic that they have in common is answered once."""
        return Teacher(self.simulated.learner, {**self.simulated.frozen, **self.shared})

    def home(self, name: str) -> Home:
        def progress(stage: str, done: int, total: int) -> None:
            self.progress(f"{name}: {stage}", done, total)

        session = self.simulated.members[name]
        if not session.rollout_worker:
            session = replace(session, data=self._files_of(name, progress))
        return session.at_home(self._checkpoints, progress)

    def _files_of(self, name: str, progress: Progress) -> MemberData:
        scenario, corpus = self.setup.scenario, self.setup.corpus
        data = MemberData(
            train=self.simulated.clean[name].samples,
            validation=self.setup.datasets.validation[name] if scenario.keeps_best else (),
            traffic=corpus.traffic(name),
            metric=metric_for(scenario.evaluation.metric, corpus.metric_rows(name)),
            allowed=self.setup.allowed,
        )
        if not scenario.defence.spot_check:
            return data
        checked = self._checkpoints.value(
            "checked",
            [name, scenario.defence.spot_check],
            list[Checked],
            lambda: self._spot_check(name, data, progress),
        )
        return replace(data, checked=checked)

    def _spot_check(self, name: str, data: MemberData, progress: Progress) -> list[Checked]:
        """What a person who knows the right answers would put in the sheet."""
        max_tokens = max_answer_tokens(self.simulated.learner, data)
        answers = self._teacher.answer(data.traffic, max_tokens, progress)
        right = {question(row): row for row in self.setup.corpus.answered_traffic(name)}
        sheet = worth_checking(answers.rows, self.setup.scenario.defence.spot_check)
        return [Checked(right[question(row)].judged(), row.answer) for row in sheet]

    @cached_property
    def _pooled(self) -> Tensors:
        """One trainer with every honest member's rows, and with all of their steps."""
        scenario = self.setup.scenario
        members = [self.simulated.clean[name] for name in self.setup.datasets.honest]
        steps = scenario.train.steps * len(members)
        beta1 = max(scenario.train.beta1, beta1_for(steps))
        everyone = replace(
            members[0],
            samples=[row for member in members for row in member.samples],
            settings=scenario.train.model_copy(update={"steps": steps, "beta1": beta1}),
            seed=seeds.derive(scenario.seed, "pooled"),
        )

        def train() -> Tensors:
            return train_alone(everyone, self.simulated.initial, self.progress, "Training pooled")

        pooled = self._checkpoints.adapter("pooled", (), train)
        self._write_baseline(pooled, "pooled")
        return pooled

    def _write_baseline(self, adapter: Tensors, *place: str) -> None:
        folder = self.history.store.folder.joinpath(BASELINES, *place)
        write_adapter(self.history, encode(adapter), folder)

    def _scored(self, name: str, models: Mapping[str, Tensors], home: Home) -> OrganisationResult:
        def score() -> OrganisationResult:
            home.progress("Scoring", 0, 1)
            if home.rollout_worker:
                metric = TASK_SUCCESS
                scored = self.evaluator.agent_scores(models, self.simulated.workers[name].sampler)
                rows = len(scored["shared"].by_row)
            else:
                metric = home.data.metric
                scored = {
                    kind: self.evaluator.scores(models[kind], name, metric) for kind in models
                }
                rows = len(self.setup.corpus.test_of(name))
            kept, baseline = compared_for_gain(scored)
            return OrganisationResult(
                metric=metric,
                rows=rows,
                scores={kind: each.means for kind, each in scored.items()},
                gain_margin=_margin(scored[kept].by_row, scored[baseline].by_row),
            )

        inputs = [name, {kind: digest(encode(model)) for kind, model in models.items()}]
        return self._checkpoints.value("scores", inputs, OrganisationResult, score)


def _margin(scores: Sequence[float], baseline: Sequence[float]) -> float | None:
    """Half of the 95% t-interval of the mean gain, with the scores paired row by row."""
    gains = [score - before for score, before in zip(scores, baseline, strict=True)]
    if len(gains) < 2:
        return None
    return float(stats.t.ppf(0.975, len(gains) - 1) * stdev(gains) / len(gains) ** 0.5)
