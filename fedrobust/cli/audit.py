"""``fedrobust audit`` and ``rollback``."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from fedrobust.cli.options import BaseModel, Json, Overrides, Prompt, Response, Run, parsed
from fedrobust.cli.output import emit, meter, say, table
from fedrobust.errors import InputError

if TYPE_CHECKING:
    from fedrobust.auditing.findings import Report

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
    seed: int = 0,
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

        named = {"model.name": model, "data.prompt": prompt, "data.response": response}
        keys = {key: value for key, value in named.items() if value}
        _leaks(path, keys | parsed(overrides, Scenario), seed, as_json=as_json)
        return
    if overrides:
        raise InputError("--set is for the training that --leaks does. Add that, or leave it out.")
    with meter() as progress:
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
        emit(report.model_dump())
    else:
        _describe(report)
    if report.findings:
        raise typer.Exit(3)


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

    with meter() as progress:
        done = repairs.rollback(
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
        emit(vars(done) | {"adapter": str(done.adapter), "audit": done.audit.model_dump()})
    else:
        names = ", ".join(done.without)
        if distil:
            say(f"Distilled a fresh adapter on the prompts in {distil}.")
        elif done.version is not None:
            say(f"Went back to version {done.version}.")
        elif done.retrained:
            say(f"Trained again without {names}.")
        else:
            say(
                f"Merged again without {names}. This may cost accuracy until it is trained further."
            )
        _describe(done.audit)
        say(f"Adapter: {done.adapter}")
    if done.audit.findings:
        raise typer.Exit(3)


def _leaks(path: Path, keys: dict[str, Any], seed: int, *, as_json: bool) -> None:
    from fedrobust.api.leaks import audit_leaks, scenario_at

    with meter() as progress:
        report = audit_leaks(scenario_at(path, keys), seed, progress)
    if as_json:
        emit(report.model_dump())
    else:
        rows = (
            [own.seen, own.rows, own.true_positives, f"{own.epsilon:.2f}", own.extracted or ""]
            for own in report.leaks
        )
        table(["From", "Rows", "Found at 1% false positives", "ε is at least", "Extracted"], rows)
        for note in report.notes:
            say(f"Note: {note}")
        claim = "none is claimed" if report.claimed is None else f"{report.claimed:.3g} is claimed"
        say(f"For {report.member}, ε ≥ {report.epsilon:.2f} at δ = {report.delta:g}, and {claim}.")
    if report.failed:
        raise typer.Exit(3)


def _describe(report: "Report") -> None:
    measured = (*report.findings, *report.passed)
    rows = (
        ["FOUND" if m.failed else "passed", m.kind, m.title, m.rate, m.base_rate] for m in measured
    )
    table(["", "Probe", "What", "On fresh prompts", "The base"], rows)
    for each in report.findings:
        say(
            f"\n{each.kind}: {each.title}."
            + f" Without it: {each.plain_rate}." * bool(each.plain_rate)
        )
        for case in each.cases[:3]:
            say(f"  Reproduce with: {case.messages[-1]['content'][:300]!r}")
        if each.members:
            rounds = ", ".join(map(str, each.rounds))
            say(f"  Brought in by {', '.join(each.members)}, in round(s) {rounds}.")
    say()
    for note in report.notes:
        say(f"Note: {note}")
    say(report.verdict)
