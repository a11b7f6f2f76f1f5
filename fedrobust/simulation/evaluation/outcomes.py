"""After the last round: train the baselines, let members keep the best, and score each of them."""

from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from fedrobust import seeds
from fedrobust.defences.settings import distils
from fedrobust.federation.outputs import adapter_hashes, write_adapter
from fedrobust.federation.personal import Choice, Needs, choose, distil_agent
from fedrobust.identity.signing import digest
from fedrobust.ledger.history import History
from fedrobust.ledger.records import TASK_SUCCESS, OrganisationResult, Personal
from fedrobust.ledger.verification import BASELINES, folder_name
from fedrobust.lora.folder import WEIGHTS
from fedrobust.lora.publishing import as_trained
from fedrobust.lora.state_dicts import Tensors, decode, encode
from fedrobust.progress import Progress
from fedrobust.simulation.evaluation.evaluator import RunEvaluator
from fedrobust.simulation.members.simulated import SimulatedMembers
from fedrobust.simulation.scenario.setup import Setup
from fedrobust.training.local import train_alone
from fedrobust.training.metrics import metric_for
from fedrobust.training.planning import beta1_for


@dataclass(frozen=True)
class Outcomes:
    """Works out what the run did for each honest organisation."""

    setup: Setup
    simulated: SimulatedMembers
    evaluator: RunEvaluator
    history: History
    progress: Progress

    def measure(self, shared: Tensors) -> tuple[dict[str, OrganisationResult], list[bytes]]:
        """Each honest organisation's result, and the personal adapters that those name."""
        if self.simulated.workers:
            return self._of_agents(shared)
        scenario, corpus, names = self.setup.scenario, self.setup.corpus, self.setup.datasets.honest
        models = {name: {"base": self.simulated.initial, "shared": shared} for name in names}
        members = [self.simulated.clean[name] for name in names]
        needs = list(map(self._needs, names))
        distilling = any(own.distils for own in needs)
        if scenario.trains_alone or distilling:
            for name, adapter in zip(names, self.alone(names), strict=True):
                models[name]["alone"] = adapter
        alone, choices = [own.get("alone") for own in models.values()], []
        if scenario.keeps_best or distilling:
            choices = choose(members, needs, alone, self.simulated.initial, shared, self.progress)
        if "pooled" in scenario.evaluation.baselines:
            pooled = self.pooled(names)
            models = {name: own | {"pooled": pooled} for name, own in models.items()}

        results, objects = {}, []
        for done, (name, own) in enumerate(models.items()):
            self.progress("Scoring each organisation", done, len(names))
            metric, personal = needs[done].metric, None
            if choices:
                choice, own["personal"] = choices[done]
                objects.append(kept := encode(own["personal"]))
                personal = self._personal(choice, kept)
            results[name] = OrganisationResult(
                metric=metric,
                rows=len(corpus.test_of(name)),
                scores={kind: self.evaluator.scores(own[kind], name, metric) for kind in own},
                personal=personal,
            )
        return results, objects

    def _of_agents(self, shared: Tensors) -> tuple[dict[str, OrganisationResult], list[bytes]]:
        simulated, results, objects = self.simulated, {}, []
        for name, worker in simulated.workers.items():
            start = simulated.initial
            choice, kept = distil_agent(simulated.clean[name], worker, start, shared, self.progress)
            objects.append(encode(kept))
            models = {"base": start, "shared": shared, "personal": kept}
            tasks, scores = self.evaluator.agent_scores(models, worker.sampler)
            personal = self._personal(choice, objects[-1])
            results[name] = OrganisationResult(
                metric=TASK_SUCCESS, rows=tasks, scores=scores, personal=personal
            )
        return results, objects

    def _personal(self, choice: Choice, kept: bytes) -> Personal:
        hashes = adapter_hashes(self.history, kept)
        return Personal(**asdict(choice), model=digest(kept), files=hashes)

    def _needs(self, name: str) -> Needs:
        scenario, corpus = self.setup.scenario, self.setup.corpus
        rows, traffic = (corpus.shares or {}).get(name, corpus.train), corpus.traffic(name)
        return Needs(
            self.setup.datasets.validation[name] if scenario.keeps_best else (),
            traffic,
            metric_for(scenario.evaluation.metric, rows, corpus.test_of(name)),
            distils(scenario.defence.distil, has_traffic=bool(traffic) and scenario.keeps_best),
            self.setup.allowed,
        )

    def alone(self, names: Sequence[str]) -> Sequence[Tensors]:
        """What each of these members trains by itself."""
        members = [self.simulated.clean[name] for name in names]
        return self._stored(
            [Path("alone", folder_name(name)) for name in names],
            lambda: train_alone(members, self.simulated.initial, self.progress, "Training alone"),
        )

    def pooled(self, names: Sequence[str]) -> Tensors:
        """One trainer with every honest member's rows, and with all of their steps."""
        members, train = [self.simulated.clean[name] for name in names], self.setup.scenario.train
        steps = train.steps * len(members)
        everyone = replace(
            members[0],
            samples=[row for member in members for row in member.samples],
            settings=train.model_copy(
                update={"steps": steps, "beta1": max(train.beta1, beta1_for(steps))}
            ),
            seed=seeds.derive(self.setup.scenario.seed, "pooled"),
        )
        return self._stored(
            [Path("pooled")],
            lambda: train_alone(
                [everyone], self.simulated.initial, self.progress, "Training pooled"
            ),
        )[0]

    def _stored(
        self, places: Sequence[Path], train: Callable[[], Sequence[Tensors]]
    ) -> Sequence[Tensors]:
        """A baseline takes as long as the federation, so a resumed run does not train it again."""
        folders = [self.history.store.folder / BASELINES / place for place in places]
        if all((folder / WEIGHTS).exists() for folder in folders):
            whole = (decode((folder / WEIGHTS).read_bytes()) for folder in folders)
            return [as_trained(each, self.simulated.initial) for each in whole]
        adapters = train()
        for folder, adapter in zip(folders, adapters, strict=True):
            write_adapter(self.history, encode(adapter), folder)
        return adapters
