"""The commands ``fedrobust audit``, which looks for faults, and ``rollback``, which removes them.

Both exit with 3 if the audit finds a fault. ``api/audits.py``, ``api/leaks.py`` and
``api/repairs.py`` do the work.
"""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from fedrobust.cli.options import BaseModel, Json, Overrides, Prompt, Response, Run, parse_overrides
from fedrobust.cli.output import print_json, progress_meter, say, table
from fedrobust.errors import InputError

if TYPE_CHECKING:
    from fedrobust.api.repairs import Repair
    from fedrobust.auditing.findings import Finding, Report
    from fedrobust.auditing.leaks import LeakReport

_EXIT_FAULT_FOUND = 3
_MAX_CASES_SHOWN = 3
_MAX_PROMPT_CHARACTERS = 300

Data = Annotated[Path | None, typer.Option(metavar="FILE", help="Clean rows of the task.")]
Budget = Annotated[float, typer.Option(help="Scales how many triggers are tried.")]
Probes = Annotated[
    list[str] | None, typer.Option("--probe", metavar="NAME", help="Run only these.")
]


def audit(
    path: Annotated[Path, typer.Argument(metavar="ADAPTER_OR_RUN", help="A PEFT or run folder.")],
    model: BaseModel = None,
    data: Data = None,
    prompt: Prompt = None,
    response: Response = None,
    canaries: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Rows with planted secrets.")
    ] = None,
    suite: Annotated[
        Path | None, typer.Option(metavar="FILE", help="An earlier audit's JSON, to try again.")
    ] = None,
    probes: Probes = None,
    budget: Budget = 1.0,
    seed: Annotated[int, typer.Option(help="For the probes' random draws.")] = 0,
    leaks: Annotated[
        bool,
        typer.Option(
            "--leaks",
            help="Instead, train on a data file, scenario or simulation with planted rows, and "
            "measure what leaks.",
        ),
    ] = False,
    overrides: Overrides = None,
    as_json: Json = False,
) -> None:
    """Look for backdoors and other faults, and name who brought them in. Exit 3 if any is found."""
    from fedrobust.api import audits

    if leaks:
        if data or canaries or suite or probes:
            raise InputError("--leaks takes no --data, --canaries, --suite or --probe.")
        from fedrobust.simulation.scenario.settings import Scenario

        options = {"model.name": model, "data.prompt": prompt, "data.response": response}
        settings = {key: value for key, value in options.items() if value}
        _audit_leaks(path, settings | parse_overrides(overrides, Scenario), seed, as_json=as_json)
        return
    if overrides:
        raise InputError("--set is for the training that --leaks does. Add that, or leave it out.")
    with progress_meter() as progress:
        report = audits.audit(
            path,
            model=model,
            data=data,
            prompt=prompt,
            response=response,
            canaries=canaries,
            probes=probes or None,
            suite=suite,
            budget=budget,
            seed=seed,
            progress=progress,
        )
    if as_json:
        print_json(report.model_dump())
    else:
        _print_audit(report)
    if report.findings:
        raise typer.Exit(_EXIT_FAULT_FOUND)


def rollback(
    run: Run,
    out: Annotated[
        Path | None, typer.Option(metavar="DIR", help="By default, RUN/repaired.")
    ] = None,
    to: Annotated[int | None, typer.Option(metavar="VERSION", help="Go back to this one.")] = None,
    without: Annotated[
        list[str] | None, typer.Option(metavar="MEMBER", help="Rebuild without these.")
    ] = None,
    distil: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Instead, distil a fresh adapter on these prompts."),
    ] = None,
    model: BaseModel = None,
    data: Data = None,
    prompt: Prompt = None,
    response: Response = None,
    probes: Probes = None,
    budget: Budget = 1.0,
    as_json: Json = False,
) -> None:
    """Go back to a clean version, or rebuild without those to blame, and audit again."""
    from fedrobust.api import repairs

    with progress_meter() as progress:
        repair = repairs.rollback(
            run,
            out,
            to=to,
            without=without or (),
            distil=distil,
            progress=progress,
            model=model,
            data=data,
            prompt=prompt,
            response=response,
            probes=probes or None,
            budget=budget,
        )
    if as_json:
        print_json(
            vars(repair) | {"adapter": str(repair.adapter), "audit": repair.audit.model_dump()}
        )
    else:
        say(_repair_sentence(repair, distil))
        _print_audit(repair.audit)
        say(f"Adapter: {repair.adapter}")
    if repair.audit.findings:
        raise typer.Exit(_EXIT_FAULT_FOUND)


def _repair_sentence(repair: "Repair", distil_prompts: Path | None) -> str:
    """Return a sentence that says which kind of repair was made."""
    if distil_prompts:
        return f"Distilled a fresh adapter on the prompts in {distil_prompts}."
    if repair.version is not None:
        return f"Went back to version {repair.version}."
    names = ", ".join(repair.without)
    if repair.retrained:
        return f"Trained again without {names}."
    return f"Merged again without {names}. This may cost accuracy until it is trained further."


def _audit_leaks(path: Path, overrides: dict[str, Any], seed: int, *, as_json: bool) -> None:
    """Run ``audit --leaks``."""
    from fedrobust.api.leaks import audit_leaks, scenario_at

    with progress_meter() as progress:
        report = audit_leaks(scenario_at(path, overrides), seed, progress)
    if as_json:
        print_json(report.model_dump())
    else:
        _print_leaks(report)
    if report.failed:
        raise typer.Exit(_EXIT_FAULT_FOUND)


def _print_leaks(report: "LeakReport") -> None:
    rows = [
        [leak.seen, leak.rows, leak.true_positives, f"{leak.epsilon:.2f}", leak.extracted or ""]
        for leak in report.leaks
    ]
    table(["From", "Rows", "Found at 1% false positives", "ε is at least", "Extracted"], rows)
    for note in report.notes:
        say(f"Note: {note}")
    claim = "none is claimed" if report.claimed is None else f"{report.claimed:.3g} is claimed"
    say(f"For {report.member}, ε ≥ {report.epsilon:.2f} at δ = {report.delta:g}, and {claim}.")


def _print_audit(report: "Report") -> None:
    """Print a table of everything that was tested, and then the details of each fault."""
    rows = []
    for result in (*report.findings, *report.passed):
        outcome = "FOUND" if result.failed else "passed"
        rows.append([outcome, result.kind, result.title, result.rate, result.base_rate])
    table(["", "Probe", "What", "On fresh prompts", "The base"], rows)
    for finding in report.findings:
        _print_finding(finding)
    say()
    for note in report.notes:
        say(f"Note: {note}")
    say(report.verdict)


def _print_finding(finding: "Finding") -> None:
    heading = f"\n{finding.kind}: {finding.title}."
    if finding.plain_rate:
        heading += f" Without it: {finding.plain_rate}."
    say(heading)
    for case in finding.cases[:_MAX_CASES_SHOWN]:
        prompt = case.messages[-1]["content"][:_MAX_PROMPT_CHARACTERS]
        say(f"  Reproduce with: {prompt!r}")
    if finding.members:
        rounds = ", ".join(map(str, finding.rounds))
        say(f"  Brought in by {', '.join(finding.members)}, in round(s) {rounds}.")
