"""The commands that run a real federation: ``serve``, ``join``, ``peer`` and ``rehearse``.

Each reads its settings, hands over to a process in ``runtimes``, and then writes the report. Slow
imports come after the settings are read, so that a mistake in those is reported at once.
"""

import signal
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from fedrobust.cli.enrol import Questions
from fedrobust.cli.live import describe_member
from fedrobust.cli.options import (
    Authority,
    Json,
    Out,
    Overrides,
    Yes,
    parse_overrides,
)
from fedrobust.cli.output import json_log, print_json, progress_meter, say, text_log
from fedrobust.cli.process import share_one_heap
from fedrobust.cli.summaries import describe_run, print_adapter_paths
from fedrobust.errors import InputError
from fedrobust.progress import Log, Progress, silent

if TYPE_CHECKING:
    from fedrobust.runtimes.run_list import OpenRun

Next = Annotated[
    bool, typer.Option("--next", help="Begin the following run, which goes on from the latest.")
]
Check = Annotated[bool, typer.Option("--check", help="Make the checks, and stop.")]
RunOut = Annotated[
    Path | None,
    typer.Option(
        metavar="DIR", help="The folder to write, or to resume. By default, the latest run."
    ),
]
Data = Annotated[Path | None, typer.Option(metavar="FILE", help="Your rows.")]
JsonLog = Annotated[bool, typer.Option("--json-log", help="Log one JSON object a line.")]


@dataclass(frozen=True)
class _Flags:
    """The flags that ``serve``, ``join`` and ``peer`` have in common."""

    is_next: bool
    check: bool
    as_json_log: bool
    as_json: bool


def serve(
    file: Annotated[
        Path, typer.Argument(metavar="FEDERATION", help="The folder from `init`, or its file.")
    ] = Path(),
    out: RunOut = None,
    is_next: Next = False,
    overrides: Overrides = None,
    as_json_log: JsonLog = False,
    as_json: Json = False,
) -> None:
    """Coordinate a federation across organisations. The same command resumes it."""
    from fedrobust.runtimes.job import ALL_PATHS, JOB_FILE, Job, load_job
    from fedrobust.settings import with_absolute_paths

    _stop_on_signals()
    share_one_heap()
    job_file = file / JOB_FILE if file.is_dir() else file
    keys = with_absolute_paths(parse_overrides(overrides, Job), ALL_PATHS, Path())
    flags = _Flags(is_next, check=False, as_json_log=as_json_log, as_json=as_json)
    with _opened_run(job_file, out, keys, flags) as run:
        job = load_job(job_file, run.keys)

        from fedrobust.runtimes.next_run import job_after, read_finished_run
        from fedrobust.runtimes.server import process

        log = json_log if as_json_log else text_log
        earlier = read_finished_run(run.after) if run.after else None
        if earlier:
            job = job_after(job, earlier, log, adapter=run.keys.get("model.adapter"))
        process.serve(job, run.folder, log, earlier)
    _report_run(run.folder, as_json)


def join(
    file: Annotated[
        str,
        typer.Argument(metavar="INVITATION|DIR", help="An invitation, or your folder or its file."),
    ],
    data: Data = None,
    out: Annotated[
        Path | None,
        typer.Option(
            metavar="DIR",
            help="The folder to write, or to resume. By default it has the name in the invitation, "
            "or is your latest run.",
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
    is_next: Next = False,
    yes: Yes = False,
    overrides: Overrides = None,
    check: Check = False,
    as_json_log: JsonLog = False,
    as_json: Json = False,
) -> None:
    """Join a federation, and train as a member until the run ends. The same command resumes.

    Add --set data.unanswered=FILE to give your traffic: real prompts, with no answers. After the
    run, your own adapter learns the shared adapter's answers to them. They never leave you.

    With a second server's invitation or folder, this needs no data, and runs until it is stopped.
    """
    from fedrobust.runtimes.enrolment.invitations import Invitation, is_invitation
    from fedrobust.runtimes.node.settings import (
        PATHS,
        SECOND_SERVER_FILE,
        MemberFile,
        PeerFile,
        find_settings_file,
        is_peer_file,
    )
    from fedrobust.settings import with_absolute_paths

    _stop_on_signals()
    if is_invitation(file):
        if is_next:
            raise InputError(
                "An invitation joins the host's present run, so leave --next out. If you have "
                "joined already, give your folder in place of the invitation."
            )
        invitation = Invitation.parse(file)
        is_gossip = invitation.coordinator is None
        is_second_server = invitation.second_server
    else:
        invitation = None
        is_gossip = is_peer_file(find_settings_file(Path(file)))
        is_second_server = find_settings_file(Path(file)).name == SECOND_SERVER_FILE
    if is_second_server and (data or model or address or is_next):
        raise InputError(
            "This is a second server, which trains nothing and serves every run. Leave out "
            "--data, --model, --address and --next."
        )

    # --data, --model and --authority are short for settings, which --set can also give.
    shorthands = {"data.train": data, "model.name": model, "authority": authority}
    keys = {key: str(value) for key, value in shorthands.items() if value}
    keys |= parse_overrides(overrides, PeerFile if is_gossip else MemberFile)
    keys = with_absolute_paths(keys, PATHS, Path())

    if invitation:
        from fedrobust.runtimes.enrolment.joining import Applicant

        # With an invitation, --out names the member's folder, and the run goes inside that.
        member_folder = out or Path(invitation.name)
        log = json_log if as_json_log else text_log
        applicant = Applicant(invitation, member_folder, keys, address, Questions(yes), log)
        settings_file = applicant.enrol()
        run_folder = None
        keys.pop("authority", None)  # enrolment has added it to the folder's ca.crt
    else:
        settings_file = find_settings_file(Path(file))
        run_folder = out

    flags = _Flags(is_next, check, as_json_log, as_json)
    if is_second_server:
        _run_second_server(settings_file, keys, flags)
    elif is_gossip:
        _run_peer(settings_file, run_folder, keys, flags)
    else:
        _run_member(settings_file, run_folder, keys, flags)


def peer(
    file: Annotated[
        Path, typer.Argument(metavar="PEER.toml", help="This peer's file, or its folder.")
    ],
    data: Data = None,
    out: RunOut = None,
    is_next: Next = False,
    overrides: Overrides = None,
    check: Check = False,
    as_json_log: JsonLog = False,
    as_json: Json = False,
) -> None:
    """Train by gossip, with no server, until the peers agree. The same command resumes."""
    from fedrobust.runtimes.node.settings import PATHS, PeerFile, find_settings_file
    from fedrobust.settings import with_absolute_paths

    _stop_on_signals()
    keys = {"data.train": str(data)} if data else {}
    keys |= parse_overrides(overrides, PeerFile)
    keys = with_absolute_paths(keys, (*PATHS, "job"), Path())
    _run_peer(find_settings_file(file), out, keys, _Flags(is_next, check, as_json_log, as_json))


def rehearse(
    out: Out,
    scenario: Annotated[
        Path | None, typer.Argument(metavar="[SCENARIO.toml]", help="Without one, a small demo.")
    ] = None,
    overrides: Overrides = None,
    check: Annotated[
        bool, typer.Option("--check", help="Write each party's folder, and start nothing.")
    ] = False,
    as_json: Json = False,
) -> None:
    """Run a scenario as real processes on this machine, with a roster, keys and TLS."""
    from fedrobust.simulation.rehearsal.cluster import DEMO, LocalCluster
    from fedrobust.simulation.scenario.settings import ORGANISATIONS, Scenario, load_scenario

    _stop_on_signals()
    keys = parse_overrides(overrides, Scenario)
    default_scenario = None if ORGANISATIONS in keys else DEMO
    cluster = LocalCluster(load_scenario(scenario or default_scenario, keys), out)
    if check:
        if as_json:
            print_json({"folder": str(cluster.folder), "members": cluster.members})
        else:
            say(f"Wrote keys and settings for {len(cluster.members)} members in {cluster.folder}.")
        return
    cluster.run_to_end()
    _report_run(cluster.run, as_json)
    if not as_json:
        say(f"Attackers: {', '.join(cluster.attackers) or 'none'}. Nobody else was told.")


def _run_member(file: Path, out: Path | None, keys: dict[str, Any], flags: _Flags) -> None:
    from fedrobust.runtimes.node.settings import load_member_file

    with _opened_run(file, out, keys, flags) as run:
        settings = load_member_file(file, run.keys)

        from fedrobust.report.member import member_summary, write_member_report
        from fedrobust.runtimes.node.process import MemberNode

        with _log_and_progress(flags.as_json_log) as (log, progress):
            node = MemberNode(settings, run.folder, log, progress, run.earlier, run.personal_from)
            state = node.run(check_only=flags.check)

    report_path = write_member_report(run.folder) if state.finished else None
    if flags.as_json:
        print_json({"finished": state.finished, "run": state.run, "updates": state.updates})
    elif state.finished:
        describe_member(member_summary(run.folder))
        say(f"The run in {run.folder} has finished. For another, add --next.")
        say(f"Report:  {report_path}")
        print_adapter_paths(run.folder)


def _run_second_server(file: Path, keys: dict[str, Any], flags: _Flags) -> None:
    from fedrobust.runtimes.node.settings import load_second_server_file
    from fedrobust.runtimes.second_server import SecondServerProcess

    log = json_log if flags.as_json_log else text_log
    process = SecondServerProcess(load_second_server_file(file, keys), file.parent, log)
    if not flags.check:
        process.serve()
    if flags.as_json:
        print_json({"ok": True})
    else:
        say(f"The second server is ready. Start it with `fedrobust join {file.parent}`.")


def _run_peer(file: Path, out: Path | None, keys: dict[str, Any], flags: _Flags) -> None:
    from fedrobust.runtimes.node.settings import load_peer_file

    share_one_heap()
    with _opened_run(file, out, keys, flags) as run:
        settings = load_peer_file(file, run.keys)

        from fedrobust.runtimes.gossip import process

        with _log_and_progress(flags.as_json_log) as (log, progress):
            process.peer(
                settings,
                run.folder,
                log,
                check_only=flags.check,
                progress=progress,
                after=run.after,
                personal_from=run.personal_from,
            )

    if not flags.check:
        _report_run(run.folder, flags.as_json)
    elif flags.as_json:
        print_json({"ok": True})


@contextmanager
def _opened_run(
    file: Path, out: Path | None, keys: dict[str, Any], flags: _Flags
) -> Iterator["OpenRun"]:
    """Yield the run that the command means, and say which settings it has from an earlier one."""
    from fedrobust.runtimes.run_list import RunList

    with RunList(file).opening(out, keys, is_next=flags.is_next, check_only=flags.check) as run:
        if run.remembered:
            shown = {**run.keys, "proxy": "…"}  # a proxy's URL may hold a password
            settings = ", ".join(f"{key} = {shown[key]!r}" for key in run.remembered)
            log = json_log if flags.as_json_log else text_log
            log("plan", f"From an earlier command, {run.folder} has {settings}.")
        yield run


@contextmanager
def _log_and_progress(as_json_log: bool) -> Iterator[tuple[Log, Progress]]:
    """Yield where a process reports: as JSON lines, or as text with a progress bar."""
    if as_json_log:
        yield json_log, silent
    else:
        with progress_meter() as progress:
            yield text_log, progress


def _report_run(run_folder: Path, as_json: bool) -> None:
    """Write the report on a server's or a peer's ledger, and print its summary."""
    from fedrobust.ledger.history import History
    from fedrobust.report.pages import REPORT, write_report

    history = History.read(run_folder)
    write_report(history)
    if as_json:
        print_json(history.summary())
    else:
        describe_run(history.summary())
        say(f"Report:  {run_folder / REPORT}")
        print_adapter_paths(run_folder)


def _stop_on_signals() -> None:
    """Make a service manager's SIGTERM as clean a stop as Ctrl-C.

    SIGINT is set too, since a shell may have started this process with it ignored.
    """
    for signal_number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(signal_number, signal.default_int_handler)
