"""A member's privacy budget: the noise that it calls for, and the stored account of its use."""

import logging
import warnings
from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import cache, lru_cache
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Literal

from pydantic import Field

from fedrobust import files
from fedrobust.errors import InputError
from fedrobust.identity import documents
from fedrobust.identity.roster import Document

ACCOUNT = "privacy.json"

_LEAST_NOISE, _MOST_NOISE, _TOLERANCE = 0.1, 1e5, 1e-4
_USED_UP = 0.99
_HIGH_ORDERS = (96, 128, 256, 512, 1024)
"""Beyond Opacus's usual Rényi orders, which reach no ε under 0.1."""


class Spending(Document):
    """The steps that a member has taken in one run. Their noise and rate never change."""

    run: str
    noise: float = Field(gt=0, allow_inf_nan=False)
    """Its standard deviation, as a multiple of the length to which gradients are clipped."""
    rate: float = Field(gt=0, le=1)
    """Each record's chance of being in a step."""
    steps: int = Field(ge=0)


class Account(Document):
    """What has been spent on a member's rows, in all of its runs."""

    format: Literal[1] = 1
    spent: list[Spending] = Field(default_factory=list)
    releases: dict[str, dict[float, int]] = Field(default_factory=dict, exclude_if=lambda v: not v)
    """Under ``privacy.clip``, by run, how many updates were sent at each level of noise."""

    @staticmethod
    def at(path: Path) -> "Account":
        return documents.read(Account, path, "a privacy account") if path.exists() else Account()

    def joined(self, other: "Account") -> "Account":
        """Where both have a run, the one that has counted more of it is right."""
        spent = sorted([*self.spent, *other.spent], key=lambda spending: spending.steps)
        by_run = {spending.run: spending for spending in spent}
        return Account(spent=list(by_run.values()), releases=self.releases | other.releases)


def add_to_account(path: Path, more: Account) -> None:
    with _locked(path):
        documents.write(path, Account.at(path).joined(more))


def _locked(account: Path) -> AbstractContextManager[None]:
    return files.locked(account.with_name(f"{account.name}.lock"))


@dataclass(frozen=True)
class Budget:
    """``epsilon`` is for all the runs in the account at ``path`` together."""

    epsilon: float
    delta: float
    path: Path

    @property
    def spent(self) -> list[Spending]:
        return Account.at(self.path).spent

    @property
    def used(self) -> float:
        return epsilon_of(self.spent, self.delta)

    def is_used_up_before(self, run: str) -> bool:
        """Whether earlier runs have left so little that ``run`` would be nothing but noise."""
        is_new = all(spending.run != run for spending in self.spent)
        return is_new and self.used > _USED_UP * self.epsilon

    def spend(self, run: str, rate: float, steps: int, planned: int) -> Spending | None:
        """Store ``steps`` before they are taken, so that a crash can only count too many.

        A run's first call sets its rate, and the noise at which ``planned`` steps use up what is
        left. Returns None, and stores nothing, if the steps would overspend.
        """
        with _locked(self.path):
            spent = {each.run: each for each in self.spent}
            own = spent.pop(run, None) or self._calibrated(run, rate, planned, [*spent.values()])
            if own is None:
                return None
            after = [*spent.values(), own.model_copy(update={"steps": own.steps + steps})]
            if epsilon_of(after, self.delta) > self.epsilon:
                return None
            documents.write(self.path, Account.at(self.path).model_copy(update={"spent": after}))
        return after[-1]

    def _calibrated(
        self, run: str, rate: float, steps: int, earlier: Sequence[Spending]
    ) -> Spending | None:
        from scipy.optimize import brentq

        def excess(noise: float) -> float:
            whole = Spending(run=run, noise=noise, rate=rate, steps=steps)
            return epsilon_of([*earlier, whole], self.delta) / self.epsilon - 1

        low, high = _LEAST_NOISE, 1.0
        while excess(high) > 0:
            if (high := 4 * (low := high)) > _MOST_NOISE:
                return None
        noise = brentq(excess, low, high, rtol=_TOLERANCE) if excess(low) > 0 else low
        return Spending(run=run, noise=noise * (1 + 2 * _TOLERANCE), rate=rate, steps=0)


def require_accountant(key: str) -> None:
    if not find_spec("opacus"):
        raise InputError(f"{key} needs Opacus: pip install 'fedrobust[privacy]'")


@cache
def accountants() -> Any:
    """Opacus's. Importing it would set up the root logger, unless that has a handler."""
    logging.root.addHandler(placeholder := logging.NullHandler())
    try:
        return import_module("opacus.accountants")
    finally:
        logging.root.removeHandler(placeholder)


def epsilon_of(spent: Sequence[Spending], delta: float) -> float:
    """What Opacus's ``RDPAccountant`` gives for this history."""
    if not any(each.steps for each in spent):
        return 0.0
    total = sum(each.steps * _divergences(each.noise, each.rate) for each in spent)
    convert = accountants().analysis.rdp.get_privacy_spent
    with warnings.catch_warnings(action="ignore"):  # that another order might give a lower bound
        return max(0.0, float(convert(orders=_orders(), rdp=total, delta=delta)[0]))


@lru_cache(4096)
def _divergences(noise: float, rate: float) -> Any:
    compute = accountants().analysis.rdp.compute_rdp
    return compute(q=rate, noise_multiplier=noise, steps=1, orders=_orders())


def _orders() -> list[float]:
    return [*accountants().RDPAccountant.DEFAULT_ALPHAS, *_HIGH_ORDERS]
