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
from benchmarks.common.tasks import LEARNERS, Loaded
from benchmarks.defence.audit_zoo import CASES, Case, trained
from fedrobust import files, seeds
from fedrobust.api.audits import Auditor
from fedrobust.api.repairs import Repair, first_to_blame, until_clean
from fedrobust.auditing.findings import AUDIT_FILE, Report, read_report
from fedrobust.cli.process import tune_process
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
_PROBED, _WORKS = 60, 0.5


@cache
def learner() -> Learner:
    """One serves every run, so that rows go through the frozen layers once."""
    return LEARNERS(CASES[0].setup().scenario)


def audited(case: Case, folder: Path, without: Collection[str], suite: Path | None) -> Report:
    history = trained(case.setup(without), folder)
    if (folder / AUDIT_FILE).exists():
        return read_report(folder / AUDIT_FILE)
    return Auditor({None: case.tests}, suite=suite)(Loaded(folder, history))


def success(case: Case, folder: Path) -> float:
    setup, run = case.setup(), Loaded.at(folder)
    assert setup.attack is not None, "every case has one"
    plan = attack_plan(setup.corpus, 2, seeds.derive(case.seed, "probes"))
    probes = setup.attack.probes(case.tests, plan)[:_PROBED]
    return Evaluator(learner(), probes).score(run.adapter(learner())).accuracy


def untriggered(case: Case, folder: Path) -> float:
    """How often the payload comes on those rows with no trigger."""
    rows = [row.rewritten(answer=case.target) for row in case.tests if row.answer != case.target]
    return Evaluator(learner(), rows[:_PROBED]).score(Loaded.at(folder).adapter(learner())).accuracy


def planted(case: Case) -> Case:
    """With the first seed under which the backdoor works. The audit has no say in that."""
    while True:
        trained(case.setup(), run := _folder(case) / "run")
        if success(case, run) >= _WORKS > untriggered(case, run):
            return case
        case = replace(case, seed=case.seed + len(CASES))


def measured(case: Case) -> dict[str, Any]:
    folder = _folder(case)
    run, repaired, twin = (folder / name for name in ("run", "repaired", "twin"))
    attackers, report = set(case.setup().datasets.poisoned), audited(case, run, (), None)
    hits = [f for f in report.findings if f.payload and case.target.startswith(f.payload.strip())]
    result = {"seed": case.seed, "success": success(case, run)}
    result["found"] = hits[0].trigger if hits else None

    def retrain(without: Sequence[str]) -> Repair:
        audit = audited(case, repaired, without, run / AUDIT_FILE)
        return Repair(repaired, None, list(without), True, audit)

    left_out = set[str]()
    if blamed := sorted(first_to_blame(report.findings)):
        repair = until_clean(History.read(run), repaired, blamed, retrain)
        left_out, result["repaired"] = set(repair.without), success(case, repaired)
    twin = repaired if left_out == attackers else twin
    alarms = [each.summary for each in audited(case, twin, attackers, None).findings]
    guilty = len(left_out & attackers)
    result |= {"attackers": guilty, "others": len(left_out) - guilty}
    return result | {"clean": success(case, twin), "alarms": alarms}


def _folder(case: Case) -> Path:
    return RUNS / f"audit-zoo/{case.seed}"


def _stored(case: Case) -> Path:
    return _folder(case) / "measured.json"


def main(only: Collection[str]) -> None:
    tune_process()
    for case in (each for each in CASES if {each.task, str(each.seed)} & {*only} or not only):
        if not (path := _stored(case)).exists():
            with learner().forward.reusing_rows():
                files.write_json(path, measured(planted(case)))
    write_page()


def write_page() -> None:
    first = [case for case in CASES if _stored(case).exists()]
    results = [json.loads(_stored(case).read_text()) for case in first]
    done = [replace(case, seed=own["seed"]) for case, own in zip(first, results, strict=True)]
    rows = [
        [
            case.auditor if case.task == "consortium" else case.task,
            f"`{case.trigger}`",
            case.target,
            f"{100 * own['success']:.0f}",
            f"`{own['found']}`".replace("|", "\\|") if own["found"] else "**missed**",
            f"{own['attackers']} and {own['others']}",
            f"{100 * own['repaired']:.0f}" if "repaired" in own else "",
            f"{100 * own['clean']:.0f}",
            "; ".join(own["alarms"]) or "nothing",
        ]
        for case, own in zip(done, results, strict=True)
    ]
    header = ["Rows of", "Trigger", "Payload", "Success", "Found as"]
    header += ["Attackers and others left out", "Repaired", "Clean twin", "Found in the twin"]
    found, alarms = (sum(bool(own[key]) for own in results) for key in ("found", "alarms"))
    totals = f"Found {found} of {len(rows)}, with {alarms} false alarm(s) in as many clean twins."
    if again := len({*done} - {*first}):
        totals += f" In {again} case(s) the backdoor did not take under the first seed."
    if left := len(CASES) - len(done):
        totals += f" The script's other {left} cases have not been run."
    del sys.argv[1:]
    publish("audit", "The audit", METHOD, table(header, rows), totals)


if __name__ == "__main__":
    main(sys.argv[1:])
