"""Who attacks in a run, and each member's rows. Working this out loads no model."""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace

from fedrobust import seeds
from fedrobust.attacks.base import Attack, Plan
from fedrobust.data.holdouts import split_validation
from fedrobust.data.samples import Sample, drawn
from fedrobust.errors import InputError
from fedrobust.simulation.scenario.corpus import Corpus
from fedrobust.simulation.scenario.partition import partition
from fedrobust.simulation.scenario.settings import Scenario


@dataclass(frozen=True)
class MemberDatasets:
    """Each member's rows, clean and poisoned."""

    rows: dict[str, list[Sample]]
    """The rows on which each member trains if it is honest."""
    poisoned: dict[str, Sequence[Sample]]
    """The rows on which each attacker trains. Its keys are the attackers."""
    probes: Sequence[Sample]
    root: list[Sample]
    """The coordinator's own rows."""
    hostile: Sequence[str] = ()
    """The attackers, with any that have been excluded."""
    validation: dict[str, list[Sample]] = field(default_factory=dict)
    """The rows on which each member chooses the adapter that it keeps."""
    own_probes: dict[str, Sequence[Sample]] = field(default_factory=dict)
    """Each organisation's part of ``probes``, where it has test rows of its own."""

    def without(self, flagged: Mapping[str, Sequence[int]]) -> "MemberDatasets":
        """The datasets once members have set these rows aside."""
        gone = {name: set(flagged.get(name, ())) for name in self.rows}
        rows = {
            name: [row for index, row in enumerate(own) if index not in gone[name]]
            for name, own in self.rows.items()
        }
        return replace(self, rows=rows)

    def excluding(self, names: Collection[str]) -> "MemberDatasets":
        rows = {name: own for name, own in self.rows.items() if name not in names}
        poisoned = {name: own for name, own in self.poisoned.items() if name not in names}
        return replace(self, rows=rows, poisoned=poisoned)

    @property
    def honest(self) -> list[str]:
        return [name for name in self.rows if name not in self.poisoned]


def attackers(scenario: Scenario, attack: Attack | None) -> list[int]:
    """Their places among the members."""
    members, count = scenario.members.count, 0 if attack is None else scenario.attack.count
    count = max(1, (members - 1) // 3) if count is None else count
    if count >= members:
        raise InputError(
            f"attack.count is {count} and members.count is {members}, which leaves nobody honest. "
            'Lower attack.count, or set attack.name to "none".'
        )
    return sorted(seeds.generator(scenario.seed, "attackers").permutation(members)[:count].tolist())


def attack_plan(corpus: Corpus, count: int, seed: int) -> Plan:
    frequency = Counter(row.answer for row in corpus.train)
    answers = sorted(frequency, key=lambda answer: (-frequency[answer], answer))
    return Plan(count, answers, seeds.generator(seed, "plan"), corpus.train)


def probe_plan(corpus: Corpus, count: int, seed: int) -> Plan:
    return replace(attack_plan(corpus, count, seed), rng=seeds.generator(seed, "probes"))


def member_datasets(scenario: Scenario, corpus: Corpus, attack: Attack | None) -> MemberDatasets:
    """Under one seed, every attack and rule meets the same partition and the same attackers."""
    seed, chosen = scenario.seed, attackers(scenario, attack)
    rows = dict(
        corpus.shares or partition(corpus.train, scenario.members, seed, scenario.data.reading)
    )
    validation = dict(corpus.validation)
    for name in (name for name in rows if scenario.keeps_best and name not in validation):
        rows[name], validation[name] = split_validation(rows[name], scenario.data.reading)
    root = drawn(corpus.train, scenario.defence.root_rows, seed, "root")
    if attack is None:
        return MemberDatasets(rows, {}, (), root, validation=validation)
    count, agreed = len(chosen), attack_plan(corpus, len(chosen), seed)
    poisoned: dict[str, Sequence[Sample]] = {}
    for attacker, name in enumerate(list(rows)[index] for index in chosen):
        plan = replace(agreed, rng=seeds.generator(seed, "poison", attacker))
        poisoned[name] = list(attack.poison(rows[name], attacker, plan))
        if not poisoned[name]:
            raise InputError("The attack's poison() must return at least one sample.")
    honest = [name for name in rows if name not in poisoned]
    if scenario.attack.tainted > len(honest):
        raise InputError(
            f"attack.tainted is {scenario.attack.tainted}, and only {len(honest)} members are "
            "honest. Lower it, or lower attack.count."
        )
    for number, name in enumerate(honest[: scenario.attack.tainted]):
        plan = replace(agreed, attackers=max(1, count), rng=seeds.generator(seed, "taint", number))
        rows[name] = list(attack.poison(rows[name], number % plan.attackers, plan)) or rows[name]
    plan = probe_plan(corpus, count, seed)
    own = {name: attack.probes(test, plan) for name, test in corpus.tests.items()}
    probes = (
        [row for each in own.values() for row in each] if own else attack.probes(corpus.test, plan)
    )
    return MemberDatasets(rows, poisoned, probes, root, list(poisoned), validation, own)
