"""``fedrobust.rollback``: take a fault out of a run, whose ledger and adapter are never changed."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any

from fedrobust.api.audits import Audited, Auditor
from fedrobust.api.simulations import simulate
from fedrobust.api.stored import run_folder
from fedrobust.auditing.findings import AUDIT, Finding, Report, read_report
from fedrobust.data.reader import Columns, Source, read_whole
from fedrobust.errors import InputError, quote, suggest
from fedrobust.federation import rounds
from fedrobust.federation.outputs import require_unused, write_adapter
from fedrobust.ledger.history import History
from fedrobust.ledger.resuming import stored_scenario
from fedrobust.ledger.retention import pruned_merges, stored_versions
from fedrobust.ledger.verification import ADAPTER
from fedrobust.member.data import MemberData
from fedrobust.outputs import require_writable
from fedrobust.progress import Progress, silent
from fedrobust.simulation.scenario.settings import load_scenario
from fedrobust.simulation.scenario.setup import prepare


@dataclass(frozen=True)
class Repair:
    """What a rollback did, and the audit of its result."""

    adapter: Path
    version: int | None
    """The version that it went back to, if it did."""
    without: list[str]
    retrained: bool
    audit: Report


def rollback(
    run: str | os.PathLike[str],
    out: str | os.PathLike[str] | None = None,
    *,
    to: int | None = None,
    without: Sequence[str] = (),
    distil: Source | None = None,
    progress: Progress = silent,
    **options: Any,
) -> Repair:
    """Write ``out/adapter``, and audit it with ``options``, which are those of :func:`audit`.

    With ``to``, it is that version. With ``without``, a simulation is run again without those
    members, and any other run has its merges made again without them. With neither, the
    run's audit decides: a simulation is run again without those to blame, until the audit blames
    no more, and any other run goes back to before the first round to blame. With ``distil``, it is
    a fresh adapter that has learnt the shared one's answers to those prompts, which needs nobody
    to blame.
    """
    folder = run_folder(Path(run))
    target = Path(out) if out else folder / "repaired"
    if distil is not None and (without or to is not None):
        raise InputError("Give only one of --distil, --to and --without.")
    audited = Audited.at(folder)
    require_writable(target / ADAPTER)
    if distil is None and audited.history is None:
        raise InputError(
            f"{folder} holds no ledger, so it has no version to go back to. Name the run folder of "
            "a coordinator, a peer or a simulation, or give --distil."
        )
    prompt, response = options.pop("prompt", None), options.pop("response", None)
    tasks = audited.tasks(options.pop("data", None), prompt=prompt, response=response)
    auditor = Auditor(tasks, progress=progress, **options)
    if distil is not None:
        require_unused(target)
        _distil(folder, distil, target / ADAPTER, prompt, auditor.model, progress)
        report = _with_suite(auditor, folder)(Audited.at(target / ADAPTER))
        return Repair(target / ADAPTER, None, [], False, report)

    history = audited.history
    assert history is not None, "a folder with no ledger was refused"
    names = [member.name for member in history.members()]
    for name in (name for name in without if name not in names):
        raise InputError(f"{folder} has no member {quote(name)}. {suggest(name, names)}")
    if to is not None and (without or not 0 <= to <= len(history.rounds)):
        raise InputError(f"Give --to a version from 0 to {len(history.rounds)}, or give --without.")
    repeatable = _is_repeatable(audited)
    if advised := to is None and not without:
        if not (folder / AUDIT).exists():
            auditor(audited)
        to, without = _advice(folder, read_report(folder / AUDIT).findings, repeatable=repeatable)
        to = to and max(version for version in stored_versions(history) if version <= to)
    _require_stored(history, to, without)

    auditor = _with_suite(auditor, folder)
    if without and repeatable:
        retrain = partial(_retrained, history, target, auditor)
        return until_clean(history, target, without, retrain) if advised else retrain(without)
    require_unused(target)
    last, since = history.store.get(history.model), pruned_merges(history)
    model = rounds.without(history, since, without, last) if to is None else _version(history, to)
    write_adapter(history, model, target / ADAPTER)
    return Repair(target / ADAPTER, to, list(without), False, auditor(Audited.at(target / ADAPTER)))


def _with_suite(auditor: Auditor, folder: Path) -> Auditor:
    """A repair is tried with what the run's audit found, unless another suite was named."""
    if auditor.suite is None and (folder / AUDIT).exists():
        return replace(auditor, suite=folder / AUDIT)
    return auditor


def _retrained(history: History, target: Path, auditor: Auditor, without: Sequence[str]) -> Repair:
    keys: dict[str, Any] = {"members.excluded": sorted({*_excluded(history), *without})}
    if history.start.planned is None:  # such a run chose no server step, so its repair must not
        keys["schedule.server_step"] = 1.0
    simulate(stored_scenario(history.start), target, overrides=keys, progress=auditor.progress)
    return Repair(target / ADAPTER, None, list(without), True, auditor(Audited.at(target)))


def until_clean(
    history: History,
    target: Path,
    blamed: Sequence[str],
    retrain: Callable[[Sequence[str]], Repair],
) -> Repair:
    """An attacker that stood behind a bolder one plants the fault again, and is then blamed too.

    That ends once half are left out, since blame can fall on an honest member too.
    """
    without, target = set(blamed), target.resolve()
    if earlier := History.find(target):  # an earlier call may have got further
        without |= _excluded(earlier) - _excluded(history)
    while True:
        repair = retrain(sorted(without))
        more = first_to_blame(repair.audit.findings) - without
        everyone = len(history.members())
        if not more or 2 * len(without) >= everyone or len(without | more) >= everyone:
            return repair
        without |= more
        aside = (target.with_name(f"{target.name}-failed-{number}") for number in count(1))
        target.rename(next(path for path in aside if not path.exists()))


def _excluded(history: History) -> set[str]:
    return set(history.start.scenario.get("members", {}).get("excluded", ()))


def first_to_blame(findings: Sequence[Finding]) -> set[str]:
    """The strongest finding's members. A weaker one is often its side effect, and goes with it."""
    named = (each for each in findings if each.members)
    top = max(named, key=lambda own: own.gain or own.rate.value - own.base_rate.value, default=None)
    return {*top.members} if top else set()


def _distil(
    run: Path, source: Source, out: Path, prompt: str | None, base: str | None, progress: Progress
) -> None:
    prompts, _ = read_whole(source, "--distil", Columns(prompt=prompt), "unanswered")
    from fedrobust.api.distilling import distil  # transformers takes seconds to import

    distil(run, MemberData(traffic=prompts), out, base=base, progress=progress)


def _require_stored(history: History, to: int | None, without: Sequence[str]) -> None:
    versions, pruned = stored_versions(history), history.rounds[: pruned_merges(history)]
    fix = f"Give --to one of: {', '.join(map(str, versions))}."
    if to is not None and to not in versions:
        raise InputError(f"Version {to} has been pruned. {fix}")
    for record in pruned:
        for name in (name for name in without if record.weights.get(name)):
            raise InputError(
                f"{quote(name)} had weight in merge {record.number}, which has been pruned. {fix}"
            )


def _advice(
    folder: Path, findings: Sequence[Finding], *, repeatable: bool
) -> tuple[int | None, list[str]]:
    if not findings:
        raise InputError(
            f"The audit of {folder} found nothing. Give --to VERSION or --without MEMBER."
        )
    if (blamed := first_to_blame(findings)) and repeatable:
        return None, sorted(blamed)
    return min(min(each.rounds, default=1) for each in findings) - 1, []


def _is_repeatable(audited: Audited) -> bool:
    """Whether this is a simulation whose data, rule and attack can all be found again."""
    if audited.history is None or audited.scenario() is None:
        return False
    start = audited.history.start
    try:
        identity = prepare(load_scenario(stored_scenario(start))).identity
    except InputError:
        return False
    return all(identity.get(key) == value for key, value in start.identity.items())


def _version(history: History, number: int) -> bytes:
    """A version that review held back is given as it was, since it was asked for by number."""
    review = history.rounds[number - 1].review if number else None
    return history.store.get((review and review.held_back) or history.model_at(number))
