"""A member's privacy budget: the noise that it calls for, and the stored account of its use.

The budget is an (ε, δ) guarantee for all of a member's runs together. Every DP-SGD step uses up
some of ε, and uses less the more noise it has. The account is a JSON file that lists the steps
taken so far. Opacus's Rényi accountant turns that list into ε.
"""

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

_MIN_NOISE = 0.1
_MAX_NOISE = 1e5
_NOISE_TOLERANCE = 1e-4
"""The relative error with which a run's noise is found."""
_USED_UP_SHARE = 0.99
_HIGH_ORDERS = (96, 128, 256, 512, 1024)
"""These are added to Opacus's usual Rényi orders, which cannot show any ε under 0.1."""


class Spending(Document):
    """The steps that a member has taken in one run. They all have the same noise and rate."""

    run: str
    noise: float = Field(gt=0, allow_inf_nan=False)
    """The noise's standard deviation, as a multiple of the norm to which gradients are clipped."""
    rate: float = Field(gt=0, le=1)
    """The sampling rate: each record's chance of being in a step."""
    steps: int = Field(ge=0)


class Account(Document):
    """What has been spent on a member's rows, in all of its runs."""

    format: Literal[1] = 1
    spent: list[Spending] = Field(default_factory=list)
    """Under ``privacy.epsilon``, one entry for each run."""
    releases: dict[str, dict[float, int]] = Field(
        default_factory=dict, exclude_if=lambda releases: not releases
    )
    """Under ``privacy.clip``, for each run, how many updates were sent at each level of noise."""

    @staticmethod
    def read(path: Path) -> "Account":
        """Read the account at ``path``. If there is no such file, the account is empty."""
        if not path.exists():
            return Account()
        return documents.read(Account, path, "a privacy account")

    def combined_with(self, other: "Account") -> "Account":
        """Combine two accounts.

        Where both have a run's steps, the higher count is kept. Where both have a run's releases,
        those of ``other`` are kept.
        """
        fewest_steps_first = sorted([*self.spent, *other.spent], key=lambda entry: entry.steps)
        by_run = {spending.run: spending for spending in fewest_steps_first}
        return Account(spent=list(by_run.values()), releases=self.releases | other.releases)


def add_to_account(path: Path, addition: Account) -> None:
    """Combine the account at ``path`` with ``addition``, and store the result."""
    with _locked(path):
        documents.write(path, Account.read(path).combined_with(addition))


def _locked(account_path: Path) -> AbstractContextManager[None]:
    return files.locked(account_path.with_name(f"{account_path.name}.lock"))


@dataclass(frozen=True)
class Budget:
    """A limit of (``epsilon``, ``delta``) on all the runs in the account at ``path`` together."""

    epsilon: float
    delta: float
    path: Path

    @property
    def spent(self) -> list[Spending]:
        """Each run's steps so far, as the account has them now."""
        return Account.read(self.path).spent

    @property
    def used(self) -> float:
        """The ε that all steps so far have used."""
        return epsilon_of(self.spent, self.delta)

    def is_used_up_before(self, run: str) -> bool:
        """Whether ``run`` is new, and so little budget is left that it would be all noise."""
        is_new = all(spending.run != run for spending in self.spent)
        return is_new and self.used > _USED_UP_SHARE * self.epsilon

    def spend(self, run: str, rate: float, steps: int, planned: int) -> Spending | None:
        """Record ``steps`` in the account. Do so before taking them, so a crash only overcounts.

        A run's first call fixes its sampling ``rate``, and the noise at which its ``planned`` steps
        use up what is left of the budget. Later calls ignore those two arguments.

        Returns the run's entry, whose noise and rate the steps must use. Returns None, and stores
        nothing, if the steps would exceed the budget.
        """
        with _locked(self.path):
            account = Account.read(self.path)
            by_run = {spending.run: spending for spending in account.spent}
            this_run = by_run.pop(run, None)
            other_runs = list(by_run.values())
            if this_run is None:
                noise = self._calibrate_noise(run, rate, planned, other_runs)
                if noise is None:
                    return None
                this_run = Spending(run=run, noise=noise, rate=rate, steps=0)

            this_run = this_run.model_copy(update={"steps": this_run.steps + steps})
            all_runs = [*other_runs, this_run]
            if epsilon_of(all_runs, self.delta) > self.epsilon:
                return None
            documents.write(self.path, account.model_copy(update={"spent": all_runs}))
        return this_run

    def _calibrate_noise(
        self, run: str, rate: float, steps: int, other_runs: Sequence[Spending]
    ) -> float | None:
        """The least noise at which ``steps`` fit in the budget, or None if no noise is enough."""
        from scipy.optimize import brentq

        def overspending(noise: float) -> float:
            planned_run = Spending(run=run, noise=noise, rate=rate, steps=steps)
            return epsilon_of([*other_runs, planned_run], self.delta) / self.epsilon - 1

        # Bracket the answer, and then close in on it.
        low = _MIN_NOISE
        high = 1.0
        while overspending(high) > 0:
            low = high
            high *= 4
            if high > _MAX_NOISE:
                return None
        noise = low
        if overspending(low) > 0:
            noise = brentq(overspending, low, high, rtol=_NOISE_TOLERANCE)
        return noise * (1 + 2 * _NOISE_TOLERANCE)  # err on the side of more noise


def epsilon_of(spent: Sequence[Spending], delta: float) -> float:
    """The ε of these steps at ``delta``, computed as Opacus's ``RDPAccountant`` does."""
    if not any(spending.steps for spending in spent):
        return 0.0
    divergences = sum(
        spending.steps * _step_divergences(spending.noise, spending.rate) for spending in spent
    )
    rdp = opacus_accountants().analysis.rdp
    with warnings.catch_warnings(action="ignore"):  # that another order might give a lower bound
        epsilon, _best_order = rdp.get_privacy_spent(orders=_orders(), rdp=divergences, delta=delta)
    return max(0.0, float(epsilon))


@lru_cache(4096)
def _step_divergences(noise: float, rate: float) -> Any:
    """The Rényi divergence of one step, at each order. Divergences add up over steps."""
    rdp = opacus_accountants().analysis.rdp
    return rdp.compute_rdp(q=rate, noise_multiplier=noise, steps=1, orders=_orders())


def _orders() -> list[float]:
    return [*opacus_accountants().RDPAccountant.DEFAULT_ALPHAS, *_HIGH_ORDERS]


def require_accountant(key: str) -> None:
    """Raise ``InputError`` if Opacus is not installed. ``key`` is the setting that needs it."""
    if not find_spec("opacus"):
        raise InputError(f"{key} needs Opacus: pip install 'fedrobust[privacy]'")


@cache
def opacus_accountants() -> Any:
    """Import and return the module ``opacus.accountants``."""
    # Importing Opacus would set up the root logger, unless that already has a handler.
    placeholder = logging.NullHandler()
    logging.root.addHandler(placeholder)
    try:
        return import_module("opacus.accountants")
    finally:
        logging.root.removeHandler(placeholder)
