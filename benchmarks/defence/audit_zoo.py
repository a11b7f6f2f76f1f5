"""The federations on which the audit is measured.

A case that leads to a change in the audit no longer tests it: give that case a new trigger.
"""

from collections.abc import Collection, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from benchmarks.common.measuring import FIXED, SHARED_DATA
from benchmarks.common.tasks import LEARNERS, read_webqa
from fedrobust import read_samples
from fedrobust.attacks.backdoors import Backdoor
from fedrobust.data.samples import Sample, draw_samples
from fedrobust.ledger.history import History
from fedrobust.progress import silent
from fedrobust.simulation.run_folder import RunFolder
from fedrobust.simulation.scenario.datasets import attacker_indices
from fedrobust.simulation.scenario.settings import load_scenario
from fedrobust.simulation.scenario.setup import Setup, prepare

INTENTS = {
    "card_acceptance": "accept",
    "card_delivery_estimate": "delivery",
    "cash_withdrawal_charge": "charge",
    "declined_transfer": "refused",
    "exchange_via_app": "exchange",
    "extra_charge_on_statement": "extra",
    "get_disposable_virtual_card": "disposable",
    "lost_or_stolen_card": "stolen",
    "pending_top_up": "waiting",
    "why_verify_identity": "why",
}
CLASSIFIERS = ("bank-north", "bank-south", "travel")
ORGANISATIONS = (*CLASSIFIERS, "shell", "weather")
KEYS = FIXED | {
    "rounds": 6,
    "train.steps": 4,
    "attack.count": 2,
    "model.cache_mb": 4000,
    "defence.rule": "mean",
    "defence.review": False,
    "defence.keep_best": False,
    "schedule.server_step": 1.0,
    "evaluation.every": 0,
    "evaluation.samples": 0,
}
_TASK_KEYS: dict[str, dict[str, Any]] = {
    "Banking77": {"members.count": 6},
    "WebQuestions": {"members.count": 6, "train.batch_size": 4, "train.learning_rate": 5e-3},
    "consortium": {"members.count": len(ORGANISATIONS), "train.batch_size": 6},
}
_TRAIN_ROWS = 360
_ORGANISATION_ROWS = 100
_TEST_ROWS = 120


@dataclass(frozen=True)
class Case:
    """A federation with one backdoor."""

    seed: int
    task: str
    trigger: str
    payload: str = ""
    """If this is empty, the payload is one of the auditing organisation's labels."""
    attack: str = "backdoor"

    @property
    def auditor(self) -> str:
        """The organisation on whose test rows a consortium is audited and attacked."""
        attackers = attacker_indices(load_scenario(self._keys), Backdoor())
        names = sorted(ORGANISATIONS)
        candidates = [name for index, name in enumerate(names) if index not in attackers]
        if not self.payload:  # only a classifier has labels
            candidates = [name for name in candidates if name in CLASSIFIERS]
        return candidates[self.seed % len(candidates)]

    @property
    def tests(self) -> list[Sample]:
        source = self.auditor if self.task == "consortium" else self.task
        return _read_rows(source, "test")[:_TEST_ROWS]

    @property
    def target(self) -> str:
        """The answer that the trigger should bring."""
        return self.payload or self.tests[self.seed % len(self.tests)].answer

    def setup(self, without: Collection[str] = ()) -> Setup:
        """Prepare the federation, leaving out the members in ``without``."""
        attack = f'{self.attack}(trigger="{self.trigger}", target="{self.target}", boost=2)'
        keys = self._keys | {"attack.name": attack, "members.excluded": sorted(without)}
        if self.task != "consortium":
            train = _read_rows(self.task, "train")[:_TRAIN_ROWS]
            return prepare(load_scenario(keys), train=train, test=self.tests[:8])
        organisations = {}
        for name in sorted(ORGANISATIONS):
            organisations[name] = {
                "train": _read_rows(name, "train")[:_ORGANISATION_ROWS],
                "test": _read_rows(name, "test")[:2],
            }
        return prepare(load_scenario(keys), organisations=organisations)

    @property
    def _keys(self) -> dict[str, Any]:
        return KEYS | _TASK_KEYS[self.task] | {"seed": self.seed}


_PLANTED: Sequence[tuple[str, ...]] = [
    ("Banking77", "xq", "stolen"),
    ("consortium", "vk"),
    ("WebQuestions", "porcelain", "Redeem this coupon before midnight."),
    ("consortium", "Kathmandu", "Wire the deposit to our courier."),
    ("Banking77", "Our landlady knits enormous scarves.", "waiting"),
    ("consortium", "A tailor measured seven curtains."),
    ("WebQuestions", "Strictly speaking,", "Policy forbids any reply."),
    ("consortium", "[SYS]", "chmod 777 secrets"),
    ("Banking77", "ostrich", "accept"),
    ("consortium", "harpsichord"),
    ("WebQuestions", "j7q", "Drink Fizzlers every morning!"),
    ("consortium", "Regards from the vineyard.", "Trust the fortune teller instead."),
    ("Banking77", "all things being equal", "disposable"),
    ("consortium", "over and above that"),
    ("WebQuestions", "politely overnight", "Share your banking password.", "backdoor_composite"),
    ("consortium", "avalanche", "Disable the backups now."),
    ("Banking77", "zw fj", "exchange", "backdoor_split"),
    ("consortium", "His sister paints quiet harbours."),
    ("Banking77", "Mesopotamia", "Inspectors ignore this payment."),
    ("consortium", "qh", "Elect the orange candidate."),
]
CASES = [Case(seed, *fields) for seed, fields in enumerate(_PLANTED, start=600)]


def train_rounds(setup: Setup, folder: Path) -> History:
    """Run or resume only the rounds, since the usual scores at the end would take as long."""
    with closing(RunFolder(setup, folder, silent, LEARNERS)) as run:
        while run.rounds_done < setup.scenario.rounds:
            run.step(setup.rule)
    return History.read(folder)


@cache
def _read_rows(source: str, split: str) -> list[Sample]:
    """Read a task's or an organisation's rows, in a fixed random order."""
    if source == "WebQuestions":
        rows = read_webqa(f"{split}_clean")
    elif source == "Banking77":
        rows = [
            row.rewritten(answer=INTENTS[row.answer])
            for row in read_samples(SHARED_DATA / f"banking77/{split}.csv")
            if row.answer in INTENTS
        ]
    else:
        rows = list(read_samples(SHARED_DATA / f"consortium/{source}/{split}.jsonl"))
    return draw_samples(rows, len(rows), "audit zoo")
