"""``fedrobust serve``, ``join``, ``peer`` and ``rehearse``."""

import signal
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any

import typer

from fedrobust.cli.enrol import Questions
from fedrobust.cli.live import describe_member
from fedrobust.cli.options import RUN, Authority, Json, Out, Overrides, Yes, parsed
from fedrobust.cli.output import describe_run, emit, json_log, meter, name_adapters, say, text_log
from fedrobust.cli.process import share_one_heap
from fedrobust.progress import Log, Progress, silent

Check = Annotated[bool, typer.Option("--check", help="Make the checks, and stop.")]
RunOut = Annotated[
    Path | None,
    typer.Option(
        metavar="DIR", help="The folder to write, or to resume. By default, run/ beside the file."
    ),
]
JsonLog = Annotated[bool, typer.Option("--json-log", help="Log one JSON object a line.")]


def serve(
    file: Annotated[
        Path, typer.Argument(metavar="FEDERATION", help="The folder from `init`, or its file.")
    ] = Path(),
    out: RunOut = None,
    overrides: Overrides = None,
    as_json_log: JsonLog = False,
    as_json: Json = False,
) -> None:
    """Coordinate a federation across organisations. The same command resumes it."""
    from fedrobust.runtimes.job import Job, load_job

    _stop_on_signals()
    share_one_heap()
    job, out = load_job(file, parsed(overrides, Job)), out or _run_beside(file)

    from fedrobust.runtimes.server import process

    process.serve(job, out, json_log if as_json_log else text_log)
    _conclude(out, as_json)


def join(
    file: Annotated[
        str,
        typer.Argument(metavar="INVITATION|DIR", help="An invitation, or your folder or its file."),
    ],
    data: Annotated[Path | None, typer.Option(metavar="FILE", help="Your rows.")] = None,
    out: Annotated[
        Path | None,
        typer.Option(
            metavar="DIR",
            help="The folder to write, or to resume. By default it has the name in the invitation, "
            "or is run/ beside your file.",
        ),
    ] = None,
    model: Annotated[
        str | None, typer.Option(metavar="DIR", help="Your copy of a model that is in a folder.")
    ] = None,
    authority: Authority = None,
    address: Annotated[
        str | None,
        typer.Option(
            metavar="HOST:PORT", help="In gossip, where others can dial you, if they can."
        ),
    ] = None,
    yes: Yes = False,
    overrides: Overrides = None,
    check: Check = False,
    as_json_log: JsonLog = False,
    as_json: Json = False,
) -> None:
    """Join a federation, and train as a member until the run ends. The same command resumes.

    Add --set data.unanswered=FILE to give your traffic: real prompts, with no answers. After the
    run, your own adapter learns the shared adapter's answers to them. They never leave you.
    """
    from fedrobust.runtimes.enrolment.invitations import Invitation, is_invitation
    from fedrobust.runtimes.node.settings import PATHS, MemberFile, PeerFile, is_peer_file, own_file
    from fedrobust.settings import with_absolute_paths

    _stop_on_signals()
    log, invitation = (
        json_log if as_json_log else text_log,
        is_invitation(file) and Invitation.parse(file),
    )
    gossip = invitation.coordinator is None if invitation else is_peer_file(own_file(Path(file)))
    named = {"data.train": data, "model.name": model, "authority": authority}
    keys = {key: str(value) for key, value in named.items() if value}
    keys = with_absolute_paths(
        keys | parsed(overrides, PeerFile if gossip else MemberFile), PATHS, Path()
    )
    if invitation:
        from fedrobust.runtimes.enrolment.joining import Applicant

        folder = out or Path(invitation.name)
        path, out = Applicant(invitation, folder, keys, address, Questions(yes), log).enrol(), None
        keys.pop("authority", None)  # the folder's own now holds it
    else:
        path = own_file(Path(file))
    (_run_peer if gossip else _run_member)(path, out, keys, check, as_json_log, as_json)


def peer(
    file: Annotated[
        Path, typer.Argument(metavar="PEER.toml", help="This peer's file, or its folder.")
    ],
    out: RunOut = None,
    overrides: Overrides = None,
    check: Check = False,
    as_json_log: JsonLog = False,
    as_json: Json = False,
) -> None:
    """Train by gossip, with no server, until the peers agree. The same command resumes."""
    from fedrobust.runtimes.node.settings import PeerFile, own_file

    _stop_on_signals()
    _run_peer(own_file(file), out, parsed(overrides, PeerFile), check, as_json_log, as_json)


def rehearse(
    out: Out,
    scenario: Annotated[
        Path | None, typer.Argument(metavar="[SCENARIO.toml]", help="Without one, a small demo.")
    ] = None,
    overrides: Overrides = None,
    as_json: Json = False,
) -> None:
    """Run a scenario as real processes on this machine, with a roster, keys and TLS."""
    from fedrobust.simulation.rehearsal.cluster import DEMO, LocalCluster
    from fedrobust.simulation.scenario.settings import ORGANISATIONS, Scenario, load_scenario

    _stop_on_signals()
    keys = parsed(overrides, Scenario)
    usual = None if ORGANISATIONS in keys else DEMO
    cluster = LocalCluster(load_scenario(scenario or usual, keys), out)
    cluster.perform()
    _conclude(cluster.run, as_json)
    if not as_json:
        say(f"Attackers: {', '.join(cluster.attackers) or 'none'}. Nobody else was told.")


def _run_member(
    file: Path,
    out: Path | None,
    keys: dict[str, Any],
    check: bool,
    as_json_log: bool,
    as_json: bool,
) -> None:
    from fedrobust.runtimes.node.settings import load_member_file

    settings, out = load_member_file(file, keys), out or _run_beside(file)

    from fedrobust.report.member import member_summary, write_member_report
    from fedrobust.runtimes.node.process import Membership

    with _reporting(as_json_log) as (log, progress):
        state = Membership(settings, out, log, progress).run(dry=check)
    page = state.finished and write_member_report(out)
    if as_json:
        emit({"finished": state.finished, "run": state.run, "updates": state.updates})
    elif state.finished:
        describe_member(member_summary(out))
        say(f"The run in {out} has finished. Another needs a new folder.")
        say(f"Report:  {page}")
        name_adapters(out)


def _run_peer(
    file: Path,
    out: Path | None,
    keys: dict[str, Any],
    check: bool,
    as_json_log: bool,
    as_json: bool,
) -> None:
    from fedrobust.runtimes.node.settings import load_peer_file

    share_one_heap()
    settings, out = load_peer_file(file, keys), out or _run_beside(file)

    from fedrobust.runtimes.gossip import process

    with _reporting(as_json_log) as (log, progress):
        process.peer(settings, out, log, dry=check, progress=progress)
    if not check:
        _conclude(out, as_json)
    elif as_json:
        emit({"ok": True})


@contextmanager
def _reporting(as_json_log: bool) -> Iterator[tuple[Log, Progress]]:
    if as_json_log:
        yield json_log, silent
    else:
        with meter() as progress:
            yield text_log, progress


def _run_beside(file: Path) -> Path:
    return (file if file.is_dir() else file.parent) / RUN


def _conclude(run: Path, as_json: bool) -> None:
    from fedrobust.ledger.history import History
    from fedrobust.report.pages import REPORT, write_report

    history = History.read(run)
    write_report(history)
    if as_json:
        emit(history.summary())
    else:
        describe_run(history.summary())
        say(f"Report:  {run / REPORT}")
        name_adapters(run)


def _stop_on_signals() -> None:
    """A service manager's stop is as clean as Ctrl-C, which a shell may have set to be ignored."""
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.default_int_handler)
