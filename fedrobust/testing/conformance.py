"""Check that a rule or an attack has the properties that runs, resuming and replay depend on.

Call ``check_rule`` or ``check_attack`` from a test. Each returns None if all is well, and otherwise
raises ``AssertionError`` with what to mend.
"""

import tempfile
from collections.abc import Iterator
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from fedrobust.aggregation import chain
from fedrobust.api.merges import aggregate
from fedrobust.attacks.named import AttackLike
from fedrobust.errors import InputError
from fedrobust.federation.pipeline import Result
from fedrobust.lora.state_dicts import decode, encode
from fedrobust.progress import silent
from fedrobust.simulation.run_folder import LearnerCache, RunFolder
from fedrobust.simulation.scenario.settings import load_scenario
from fedrobust.simulation.scenario.setup import prepare
from fedrobust.testing.tiny import tiny_model

_A_KEY = "layer.lora_A.weight"
_B_KEY = "layer.lora_B.weight"
_RANK = 3
_MEMBER_COUNT = 11
_HOSTILE_COUNT = 2

Adapter = dict[str, Tensor]


def check_rule(rule: chain.RuleLike, *, robust: bool = True) -> None:
    """Raise ``AssertionError`` with every way in which ``rule`` falls short.

    In both spaces, a rule must give the same result for the same seed, ignore the members' order,
    leave its inputs unchanged, survive identical updates, and keep its history as tensors. It must
    not depend on how a product is factored. If it is ``robust``, ``f`` huge updates must not drag
    the result away.
    """
    steps = chain.rule(rule, f=_HOSTILE_COUNT)
    problems = []
    for space in ("product", "flat"):
        trial = _RuleTrial(replace(steps, flat=space == "flat"))
        problems += [f"in the {space} space, {problem}" for problem in trial.problems(robust)]
    if problems:
        raise AssertionError(f"The rule {steps} fails:\n- " + "\n- ".join(problems))


def check_attack(attack: AttackLike) -> None:
    """Raise ``AssertionError`` unless ``attack`` sends valid adapters, the same in every run.

    In each space, this simulates two rounds on a tiny model, twice.
    """
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        scenario = load_scenario(
            {
                "model.name": tiny_model(folder / "model"),
                "rounds": 2,
                "members.count": 5,
                "evaluation.every": 0,
                "data.test_rows": 16,
                "train.steps": 1,
                "attack.count": 2,
            }
        )
        learners = LearnerCache()  # shared, so that the model is loaded once

        def simulate(rule: str, name: str) -> list[Any]:
            """Run the scenario, and return each round's record."""
            setup = prepare(scenario, rule=rule, attack=attack)
            with closing(RunFolder(setup, folder / name, silent, learners)) as run:
                return [run.step(setup.rule) for _ in range(scenario.rounds)]

        for space, rule in (("product", "mean"), ("flat", "flat:mean")):
            first_run = simulate(rule, f"{space}-0")
            second_run = simulate(rule, f"{space}-1")
            refusals = [refusal for record in first_run for refusal in record.refusals]
            if refusals:
                raise AssertionError(
                    f"In the {space} space, an update is refused: {refusals[0].reason}"
                )
            if first_run != second_run:
                raise AssertionError(
                    "Two runs differ. Keep no state, and draw from view.rng alone."
                )


class _RuleTrial:
    """A made-up round for a rule: members start at ``base``, and honest ones end near ``goal``."""

    def __init__(self, steps: chain.Chain) -> None:
        self.steps = steps
        self.generator = torch.Generator().manual_seed(0)
        zeros = {
            _A_KEY: torch.zeros(_RANK, 12, dtype=torch.float64),
            _B_KEY: torch.zeros(10, _RANK, dtype=torch.float64),
        }
        self.base = self._add_noise(zeros, 1)
        self.goal = self._add_noise(self.base, 0.1)
        self.honest = [
            self._add_noise(self.goal, 0.02 + 0.003 * member) for member in range(_MEMBER_COUNT)
        ]
        self.step_length = _distance(self.goal, self.base)

    def problems(self, robust: bool) -> Iterator[str]:
        """Describe each check that the rule fails."""
        honest = self.honest
        bytes_before = [encode(update) for update in honest]
        try:
            first = self._merge(honest)
        except InputError as error:
            yield str(error)
            return

        def matches_first(result: Result) -> bool:
            return _distance(result.merged, first.merged) <= 1e-4 * self.step_length

        if [encode(update) for update in honest] != bytes_before:
            yield "it changes its inputs"
        if not matches_first(self._merge(honest)):
            yield "two runs differ; keep history in updates.state, and draw from updates.rng"
        if not matches_first(self._merge(honest[::-1], ids=range(_MEMBER_COUNT)[::-1])):
            yield "the result depends on the members' order"
        if all(isinstance(value, Tensor) for value in first.state.values()):
            self._merge(honest, state=decode(encode(first.state)))  # a stored state must be usable
        else:
            yield "its state must hold tensors only, or the ledger cannot store it"
        if not self._survives_identical_updates():
            yield "identical updates give NaN, as from a division by a zero distance"
        if not self.steps.flat:
            refactored = [self._refactor(honest[0]), *honest[1:]]
            if not matches_first(self._merge(refactored)):
                yield "the result depends on how a member factors B·A"
        if robust and not self._resists_huge_updates():
            yield f"{_HOSTILE_COUNT} huge updates among {_MEMBER_COUNT} drag the result away"

    def _survives_identical_updates(self) -> bool:
        try:
            self._merge([self.goal] * _MEMBER_COUNT)
            self._merge([self.base] * _MEMBER_COUNT)  # these are zero steps as well
        except InputError:
            return False
        return True

    def _resists_huge_updates(self) -> bool:
        hostile = [self._add_noise(self.base, 1000) for _ in range(_HOSTILE_COUNT)]
        result = self._merge(hostile + self.honest[_HOSTILE_COUNT:])
        return _distance(result.merged, self.goal) <= 3 * self.step_length

    def _merge(self, updates: list[Adapter], **options: Any) -> Result:
        return aggregate(updates, self.steps, base=self.base, reference=self.goal, **options)

    def _add_noise(self, adapter: Adapter, deviation: float) -> Adapter:
        noisy = {}
        for key, tensor in adapter.items():
            noise = torch.randn(tensor.shape, generator=self.generator, dtype=tensor.dtype)
            noisy[key] = tensor + deviation * noise
        return noisy

    def _refactor(self, adapter: Adapter) -> Adapter:
        """Other factors of the same product: ``(BR, R⁻¹A)`` for a random ``R``."""
        change = torch.randn(_RANK, _RANK, generator=self.generator, dtype=torch.float64)
        return {_A_KEY: change.inverse() @ adapter[_A_KEY], _B_KEY: adapter[_B_KEY] @ change}


def _distance(left: Adapter, right: Adapter) -> float:
    """The distance between two adapters' products."""
    return float((left[_B_KEY] @ left[_A_KEY] - right[_B_KEY] @ right[_A_KEY]).norm())
