"""The commands that found a federation and admit members: ``init``, ``invite`` and ``approve``.

The questions that ``join`` asks a newcomer are here too. The work is in ``runtimes/enrolment``.
"""

import sys
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from fedrobust.cli.options import Json, Overrides, Yes, parse_overrides
from fedrobust.cli.output import print_json, print_stderr, say
from fedrobust.errors import InputError, quote

if TYPE_CHECKING:
    from fedrobust.identity.roster import Roster
    from fedrobust.runtimes.job import Job

_MAX_INVITATION_HOURS = 24 * 365


def init(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="The folder to make.")],
    address: Annotated[
        str, typer.Option(metavar="HOST:PORT", help="What members will dial.")
    ] = "127.0.0.1:8443",
    model: Annotated[str | None, typer.Option(metavar="M", help="The base model.")] = None,
    name: Annotated[str, typer.Option(help="The host's name in the roster.")] = "coordinator",
    gossip: Annotated[
        bool, typer.Option("--gossip", help="Members train by gossip. The host only invites.")
    ] = False,
    overrides: Overrides = None,
    as_json: Json = False,
) -> None:
    """Found a federation: make the host's key, its certificate and federation.toml."""
    from fedrobust.runtimes.enrolment.founding import found_federation
    from fedrobust.runtimes.job import JOB_FILE, Job

    keys: dict[str, Any] = {"server.address": address}
    if model:
        keys["model.name"] = model
    if gossip:
        keys["schedule.mode"] = "gossip"
    job = found_federation(folder, name, keys | parse_overrides(overrides, Job))

    if as_json:
        print_json({"file": str(folder / JOB_FILE), "address": job.server.address})
        return
    say(f"Wrote {folder / JOB_FILE}. Members will dial {job.server.address}. Next:\n")
    say(f"  fedrobust invite NAME NAME NAME --federation {folder}")
    if job.privacy.hide_updates:
        say(f"  fedrobust invite NAME --second-server --federation {folder}")
    say(f"  fedrobust serve {folder}")


def invite(
    names: Annotated[list[str], typer.Argument(metavar="NAME...", help="The organisations.")],
    federation: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="The folder from `init`, if not the only one here."),
    ] = None,
    hours: Annotated[float, typer.Option(help="How long each is valid.")] = 72,
    second_server: Annotated[
        bool,
        typer.Option("--second-server", help="Invite it to help hide updates, and not to train."),
    ] = False,
    withdraw: Annotated[
        bool, typer.Option("--withdraw", help="Cancel these invitations and their applications.")
    ] = False,
    as_json: Json = False,
) -> None:
    """Print one invitation for each organisation. Each can be used once."""
    from fedrobust.runtimes.enrolment.register import Register
    from fedrobust.runtimes.job import JOB_FILE, load_job

    if not 0 < hours <= _MAX_INVITATION_HOURS:
        raise InputError("--hours must be above 0, and at most a year's.")
    register = Register(load_job(federation or _find_only_file(JOB_FILE), overrides={}))

    if withdraw:
        register.withdraw(names)
        if as_json:
            print_json({"withdrawn": names})
        else:
            say(f"Withdrawn: {', '.join(names)}.")
        return

    invitations = register.invite(names, valid_seconds=3600 * hours, second_server=second_server)
    if as_json:
        print_json(
            {"invitations": {invitation.name: invitation.line for invitation in invitations}}
        )
        return
    for invitation in invitations:
        print_stderr(f"\nFor {invitation.name}:")
        print(invitation.line, flush=True)
    command = "fedrobust join LINE" if second_server else "fedrobust join LINE --data ITS_ROWS"
    print_stderr(f"\nSend each its own line, privately. It runs: {command}")


def approve(
    folder: Annotated[
        Path | None, typer.Argument(metavar="[DIR]", help="Your folder from `join`, or your file.")
    ] = None,
    fingerprint: Annotated[
        str | None, typer.Option(help="Sign, without asking, if this newcomer is the only change.")
    ] = None,
    key: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="Your organisation.key, if not beside the node's key."),
    ] = None,
    yes: Yes = False,
    as_json: Json = False,
) -> None:
    """See who asks to join, and sign for them."""
    from fedrobust.runtimes.enrolment import approval
    from fedrobust.runtimes.node.settings import MEMBER_FILE, PEER_FILE, load_node_file

    def ask_consent(roster: "Roster", has_signed_another: bool) -> None:
        _show_roster(roster)
        if has_signed_another:  # --yes does not answer this question
            print_stderr(
                "You have signed another proposal for this version. Two can fork the roster."
            )
            _confirm("Have the others confirmed that it was withdrawn?")
        if fingerprint:
            _require_only_newcomer(roster, fingerprint)
        elif not yes:
            _confirm("Is that the fingerprint that they gave you? Sign?")

    settings = load_node_file(folder or _find_only_file(MEMBER_FILE, PEER_FILE))
    roster, signed = approval.approve(settings, key, ask_consent)
    missing = 0
    if roster.proposal:
        missing = roster.voters.quorum - len(roster.proposal.signers(roster.voters))

    if as_json:
        print_json({"signed": signed, "version": roster.latest.number, "missing": missing})
        return
    say("Signed." if signed else "Nothing awaits your signature.")
    message = f"Version {roster.latest.number} of the roster is in force."
    if missing:
        message += f" The next needs {missing} more signature(s)."
    say(message)


@dataclass(frozen=True)
class Questions:
    """Asks a newcomer for its consent on the terminal. This is ``joining.Consent`` for ``join``."""

    yes: bool
    """Whether ``--yes`` was given. Everything is then shown, and nothing is asked."""

    def to_terms(self, job: "Job", revision: str, others: list[str], rows: int | None) -> None:
        from fedrobust.settings import explicit_settings

        if job.schedule.mode == "gossip":
            readers = "every other member"
        elif job.privacy.hide_updates:
            readers = (
                "the coordinator under a mask. It learns a short sketch of each. With the second "
                "server's help it could read them all, so check who runs that"
            )
        else:
            readers = "the coordinator, and to other members only if you set policy.share_updates"
        print_stderr(f"Model:    {job.model.name}, at {revision}")
        print_stderr(f"Members:  you, {', '.join(others) or 'and nobody else yet'}")
        print_stderr(f"Your rows stay here. Your updates, which can reveal rows, go to {readers}.")
        if rows:
            print_stderr(
                f"To plan the run, the host is told that you have {rows:,} rows, their length and "
                "kind, and whether you have a GPU. policy.report_figures = false withholds that."
            )

        print_stderr("Settings, of which the rest are defaults or follow from the model and rows:")
        settings = {"defence.rule": job.defence.rule} | explicit_settings(job)
        for key, value in settings.items():
            if key not in ("model.name", "model.revision"):
                print_stderr(f"  {key} = {value!r}")
        if not self.yes:
            _confirm("Join?")

    def to_roster(self, roster: "Roster") -> None:
        _show_roster(roster)
        if not self.yes:
            _confirm("Are these the fingerprints that they gave you?")


def _show_roster(roster: "Roster") -> None:
    """Print each organisation's fingerprint, and what any proposal would change."""
    version = roster.proposal or roster.latest
    print_stderr(f"Version {version.number} of the roster:")
    for card, change in roster.changes():
        print_stderr(f"  {card.fingerprint}  {card.name}  {change}".rstrip())
    if version.coordinator:
        print_stderr(
            f"  {version.coordinator.fingerprint}  {version.coordinator.name}, which coordinates"
        )
    if version.second_server:
        card = version.second_server
        print_stderr(f"  {card.fingerprint}  {card.name}, the second server")


def _require_only_newcomer(roster: "Roster", fingerprint: str) -> None:
    """Raise unless the proposal's one change is to admit the card with that fingerprint."""
    changes = [(card.fingerprint, change) for card, change in roster.changes() if change]
    if changes != [(fingerprint.strip().lower(), "joins")]:
        raise InputError(
            f"The proposal is not only that {quote(fingerprint)} joins. Nothing was signed."
        )


def _confirm(question: str) -> None:
    """Ask a question on the terminal, and raise ``InputError`` unless the answer is yes."""
    print(f"{question} [y/N] ", end="", file=sys.stderr, flush=True)
    answer = sys.stdin.readline()
    if not answer:
        raise InputError("There was nobody to ask. Run it on a terminal, or pass --yes.")
    if answer.strip().lower() not in ("y", "yes"):
        raise InputError("You did not agree, so nothing was signed. The same command asks again.")


def _find_only_file(*names: str) -> Path:
    """Find the only file with one of these names in the current folder, or else one level down."""
    for prefix in ("", "*/"):
        paths = [path for name in names for path in Path().glob(prefix + name)]
        if len(paths) == 1:
            return paths[0]
    raise InputError(f"There is no {names[0]} here, or there are several. Name the folder.")
