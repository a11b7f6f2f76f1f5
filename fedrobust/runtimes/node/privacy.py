"""A node's use of its member's privacy budget, which lasts from one run to the next."""

from collections import Counter
from pathlib import Path

from fedrobust.runtimes.node.settings import NodeFile
from fedrobust.runtimes.protocol import DeclinedError
from fedrobust.training.privacy import whole_updates
from fedrobust.training.privacy.budget import ACCOUNT, Account, Budget, add_to_account


def open_account(settings: NodeFile, member: str, run_folder: Path) -> Path:
    """The member's account, which is beside its key. It takes in any that ``run_folder`` holds."""
    beside_key = Path(settings.key).with_name(f"{member}.{ACCOUNT}")
    path = Path(settings.privacy.account or beside_key)
    if (run_folder / ACCOUNT).exists():
        add_to_account(path, Account.at(run_folder / ACCOUNT))
    return path


def require_budget(budget: Budget, run: str) -> None:
    if budget.is_used_up_before(run):
        raise DeclinedError(
            "policy",
            f"Earlier runs have spent ε = {budget.used:.3g} of privacy.epsilon = "
            f"{budget.epsilon:g}. Raise that key to train on the same rows again. For other rows, "
            "name a new file in privacy.account.",
        )


def spend_release(settings: NodeFile, account: Path, run: str, releases: dict[float, int]) -> float:
    """Under ``privacy.clip``, store ``run``'s count of updates. Returns the ε of all runs."""
    privacy, total = settings.privacy, Counter[float]()
    for counts in (Account.at(account).releases | {run: releases}).values():
        total.update(counts)
    spent = whole_updates.epsilon(total, privacy.delta)
    if privacy.max_epsilon and spent > privacy.max_epsilon:
        message = f"Another update would spend ε = {spent:.3g}, over privacy.max_epsilon."
        raise DeclinedError("policy", message)
    add_to_account(account, Account(releases={run: releases}))
    return spent
