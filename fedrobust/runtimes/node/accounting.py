"""Count what a node's updates spend: its allowance of updates, and its member's privacy budget.

There are two kinds of privacy. ``privacy.epsilon`` trains by DP-SGD, which spends its budget step
by step. ``privacy.clip`` adds noise to each whole update, which is then called a release. Both are
recorded in the member's account, a file that lasts from one run to the next.
"""

from collections import Counter
from functools import cached_property
from pathlib import Path

from fedrobust.progress import Log
from fedrobust.runtimes.node.rows import MemberRows
from fedrobust.runtimes.node.settings import NodeFile
from fedrobust.runtimes.node.store import MemberStore
from fedrobust.runtimes.protocol import DeclinedError
from fedrobust.training.privacy import whole_updates
from fedrobust.training.privacy.budget import ACCOUNT, Account, Budget, add_to_account


class Accounting:
    """Keeps the counts in the node's folder and in the member's account, and enforces limits."""

    def __init__(self, settings: NodeFile, member: str, store: MemberStore, log: Log) -> None:
        self._settings = settings
        self._member = member
        self._store = store
        self._log = log

    @cached_property
    def account(self) -> Path:
        """The path of the member's account. Any account in the run's folder is added to it."""
        beside_key = Path(self._settings.key).with_name(f"{self._member}.{ACCOUNT}")
        path = Path(self._settings.privacy.account or beside_key)
        in_run_folder = self._store.folder / ACCOUNT
        if in_run_folder.exists():
            add_to_account(path, Account.read(in_run_folder))
        return path

    def require_budget_left(self) -> None:
        """Refuse, before the node connects, to begin a run with a privacy budget that is spent."""
        privacy = self._settings.privacy
        if privacy.epsilon and self._store.state.run is None:
            self._require_dp_budget(Budget(privacy.epsilon, privacy.delta, self.account), run="")

    def count_update(self, run: str, rows: MemberRows, dp_budget: Budget | None) -> None:
        """Count one more update from ``rows``, or raise ``DeclinedError`` if none is allowed.

        Call this before the update is made, so that a crash can only count too many.
        ``dp_budget`` is that of DP-SGD, if the node trains by it.
        """
        state, privacy = self._store.state, self._settings.privacy
        if dp_budget:
            self._require_dp_budget(dp_budget, run)
        max_updates = self._settings.policy.max_updates
        if max_updates and state.updates >= max_updates:
            raise DeclinedError("policy", "policy.max_updates is used up. Raise it to go on.")

        noise = privacy.noise if privacy.clip else 0.0
        releases = dict(state.releases)
        releases[noise] = releases.get(noise, 0) + 1
        if privacy.clip:
            self.log_spent(self._record_releases(run, releases))
        self._store.update(
            updates=state.updates + 1,
            releases=releases,
            private_updates=state.private_updates + (1 if privacy.epsilon else 0),
            reading=rows.reading,
            contents=rows.contents,
        )

    def log_spent(self, epsilon: float, *, has_run_out: bool = False) -> None:
        """Tell the operator how much of the privacy budget is spent."""
        delta = self._settings.privacy.delta
        message = f"Spent so far: ε = {epsilon:.3g} at δ = {delta:g}."
        if has_run_out:
            message += " The budget has run out, so this update and later ones change nothing."
        self._log("privacy", message, epsilon=str(epsilon), delta=delta)

    def _require_dp_budget(self, budget: Budget, run: str) -> None:
        state = self._store.state
        if state.updates > state.private_updates:
            raise DeclinedError(
                "policy",
                "This node has already sent updates without privacy.epsilon, so no budget holds "
                "for its rows. Leave that key out, or join another run with other rows.",
            )
        if budget.is_used_up_before(run):
            raise DeclinedError(
                "policy",
                f"Earlier runs have spent ε = {budget.used:.3g} of privacy.epsilon = "
                f"{budget.epsilon:g}. Raise that key to train on the same rows again. For other "
                "rows, name a new file in privacy.account.",
            )

    def _record_releases(self, run: str, releases: dict[float, int]) -> float:
        """Store this run's count of releases at each level of noise. Return the ε of all runs."""
        privacy = self._settings.privacy
        releases_by_run = Account.read(self.account).releases | {run: releases}
        all_releases: Counter[float] = Counter()
        for counts in releases_by_run.values():
            all_releases.update(counts)
        epsilon = whole_updates.epsilon(all_releases, privacy.delta)
        if privacy.max_epsilon and epsilon > privacy.max_epsilon:
            message = f"Another update would spend ε = {epsilon:.3g}, over privacy.max_epsilon."
            raise DeclinedError("policy", message)
        add_to_account(self.account, Account(releases={run: releases}))
        return epsilon
