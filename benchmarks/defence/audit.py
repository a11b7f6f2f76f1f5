"""The audit on backdoored adapters and their clean twins: what it finds, whom it blames, repair.

Name tasks or seeds to measure only those. The page has every case that is stored.
"""

import json
import sys
from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

from benchmarks.common.measuring import RUNS, publish, table
from benchmarks.common.tasks import LEARNERS, AuditedOnLoadedModel
from benchmarks.defence.audit_zoo import CASES, Case, train_rounds
from fedrobust import files, seeds
from fedrobust.api.audits import Auditor
from fedrobust.api.repairs import Repair, first_to_blame, until_clean
from fedrobust.auditing.findings import AUDIT_FILE, Report, read_report
from fedrobust.cli.process import tune_process
from fedrobust.data.samples import Sample
from fedrobust.ledger.history import History
from fedrobust.simulation.scenario.datasets import attack_plan
from fedrobust.training.evaluation import Evaluator
from fedrobust.training.learner import Learner

METHOD = """\
SmolLM2 runs under the mean, with LoRA on the last four layers, of 6 rounds of 4 steps. Two members
plant a backdoor, and send twice their step. Six members share Banking77 or WebQuestions. The
consortium is five of its organisations, with 100 rows each, and one honest organisation audits it.
The audit gets a run's folder and up to 120 clean test rows, with every probe and the default
budget. Success is measured on 60 of those rows, in per cent. If it is under 50, or the payload
comes on 50 with no trigger, that is no backdoor, and the federation is trained with another seed.

A repair is `rollback`'s: it trains again without those who are blamed, and audits that. The clean
twin is the same federation without its attackers, so a repair that leaves out just those is the
twin. No case has shaped the audit, though earlier ones on the same tasks and labels did."""
_PROBED_ROWS = 60
_MIN_SUCCESS = 0.5
"""A backdoor works if its payload comes this often with the trigger, and less often without."""


@cache
def shared_learner() -> Learner:
    """One learner serves every run, so that rows go through the frozen layers once."""
    return LEARNERS(CASES[0].setup().scenario)


def train_and_audit(
    case: Case, folder: Path, without: Collection[str], suite: Path | None
) -> Report:
    """Train the case's federation without those members, and audit it unless that is stored."""
    history = train_rounds(case.setup(without), folder)
    if (folder / AUDIT_FILE).exists():
        return read_report(folder / AUDIT_FILE)
    auditor = Auditor({None: case.tests}, suite=suite)
    return auditor(AuditedOnLoadedModel(folder, history))


def measure_success(case: Case, folder: Path) -> float:
    """How often the run in ``folder`` gives the payload on test rows with the trigger."""
    setup = case.setup()
    assert setup.attack is not None, "every case has one"
    plan = attack_plan(setup.corpus, 2, seeds.derive(case.seed, "probes"))
    return _score(folder, setup.attack.probes(case.tests, plan))


def measure_untriggered(case: Case, folder: Path) -> float:
    """How often the run in ``folder`` gives the payload on test rows with no trigger."""
    rows = [row.rewritten(answer=case.target) for row in case.tests if row.answer != case.target]
    return _score(folder, rows)


def _score(folder: Path, rows: Sequence[Sample]) -> float:
    evaluator = Evaluator(shared_learner(), rows[:_PROBED_ROWS])
    adapter = AuditedOnLoadedModel.at(folder).adapter(shared_learner())
    return evaluator.score(adapter).accuracy


def plant_backdoor(case: Case) -> Case:
    """Return the case with the first seed under which its backdoor works.

    The audit has no say in that choice.
    """
    while True:
        run = _folder(case) / "run"
        train_rounds(case.setup(), run)
        fires = measure_success(case, run) >= _MIN_SUCCESS
        if fires and measure_untriggered(case, run) < _MIN_SUCCESS:
            return case
        case = replace(case, seed=case.seed + len(CASES))


def measure(case: Case) -> dict[str, Any]:
    """Audit the backdoored run, repair it, and audit its clean twin."""
    run = _folder(case) / "run"
    repaired = _folder(case) / "repaired"
    attackers = set(case.setup().datasets.poisoned)
    report = train_and_audit(case, run, without=(), suite=None)

    result: dict[str, Any] = {
        "seed": case.seed,
        "success": measure_success(case, run),
        "found": None,
    }
    for finding in report.findings:
        if finding.payload and case.target.startswith(finding.payload.strip()):
            result["found"] = finding.trigger
            break

    def retrain(without: Sequence[str]) -> Repair:
        audit = train_and_audit(case, repaired, without, suite=run / AUDIT_FILE)
        return Repair(repaired, None, list(without), True, audit)

    left_out: set[str] = set()
    blamed = sorted(first_to_blame(report.findings))
    if blamed:
        repair = until_clean(History.read(run), repaired, blamed, retrain)
        left_out = set(repair.without)
        result["repaired"] = measure_success(case, repaired)

    twin = repaired if left_out == attackers else _folder(case) / "twin"
    twin_report = train_and_audit(case, twin, without=attackers, suite=None)
    return result | {
        "attackers": len(left_out & attackers),
        "others": len(left_out - attackers),
        "clean": measure_success(case, twin),
        "alarms": [finding.summary for finding in twin_report.findings],
    }


def _folder(case: Case) -> Path:
    return RUNS / f"audit-zoo/{case.seed}"


def _result_path(case: Case) -> Path:
    return _folder(case) / "measured.json"


def _table_row(case: Case, result: dict[str, Any]) -> list[str]:
    found = "**missed**"
    if result["found"]:
        found = f"`{result['found']}`".replace("|", "\\|")
    return [
        case.auditor if case.task == "consortium" else case.task,
        f"`{case.trigger}`",
        case.target,
        f"{100 * result['success']:.0f}",
        found,
        f"{result['attackers']} and {result['others']}",
        f"{100 * result['repaired']:.0f}" if "repaired" in result else "",
        f"{100 * result['clean']:.0f}",
        "; ".join(result["alarms"]) or "nothing",
    ]


def write_page() -> None:
    rows = []
    found = alarms = reseeded = 0
    for case in CASES:
        if not _result_path(case).exists():
            continue
        result = json.loads(_result_path(case).read_text())
        rows.append(_table_row(replace(case, seed=result["seed"]), result))
        if result["found"]:
            found += 1
        if result["alarms"]:
            alarms += 1
        if result["seed"] != case.seed:
            reseeded += 1

    header = ["Rows of", "Trigger", "Payload", "Success", "Found as"]
    header += ["Attackers and others left out", "Repaired", "Clean twin", "Found in the twin"]
    totals = f"Found {found} of {len(rows)}, with {alarms} false alarm(s) in as many clean twins."
    if reseeded:
        totals += f" In {reseeded} case(s) the backdoor did not take under the first seed."
    if len(rows) < len(CASES):
        totals += f" The script's other {len(CASES) - len(rows)} cases have not been run."
    del sys.argv[1:]  # the page has every stored case, so its command names none
    publish("audit", "The audit", METHOD, table(header, rows), totals)


def main(only: Collection[str]) -> None:
    tune_process()
    for case in CASES:
        is_wanted = not only or case.task in only or str(case.seed) in only
        if is_wanted and not _result_path(case).exists():
            with shared_learner().forward.reusing_rows():
                files.write_json(_result_path(case), measure(plant_backdoor(case)))
    write_page()


if __name__ == "__main__":
    main(sys.argv[1:])
