"""``fedrobust init``, ``invite`` and ``approve``, and the questions that ``join`` asks."""

import sys
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from fedrobust.cli.options import Json, Overrides, Yes, parsed
from fedrobust.cli.output import emit, say, tell
from fedrobust.errors import InputError, quote

if TYPE_CHECKING:
    from fedrobust.identity.roster import Roster
    from fedrobust.runtimes.job import Job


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
    from fedrobust.runtimes.enrolment.founding import found
    from fedrobust.runtimes.job import JOB_FILE, Job

    keys: dict[str, Any] = {"server.address": address} | ({"model.name": model} if model else {})
    keys |= {"schedule.mode": "gossip"} if gossip else {}
    job = found(folder, name, keys | parsed(overrides, Job))
    if as_json:
        emit({"file": str(folder / JOB_FILE), "address": job.server.address})
        return
    say(f"Wrote {folder / JOB_FILE}. Members will dial {job.server.address}. Next:\n")
    say(f"  fedrobust invite NAME NAME NAME --federation {folder}\n  fedrobust serve {folder}")


def invite(
    names: Annotated[list[str], typer.Argument(metavar="NAME...", help="The organisations.")],
    federation: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="The folder from `init`, if not the only one here."),
    ] = None,
    hours: Annotated[float, typer.Option(help="How long each is valid.")] = 72,
    withdraw: Annotated[
        bool, typer.Option("--withdraw", help="Cancel these invitations and their applications.")
    ] = False,
    as_json: Json = False,
) -> None:
    """Print one invitation for each organisation. Each can be used once."""
    from fedrobust.runtimes.enrolment.register import Register
    from fedrobust.runtimes.job import JOB_FILE, load_job

    if not 0 < hours <= 24 * 365:
        raise InputError("--hours must be above 0, and at most a year's.")
    register = Register(load_job(federation or _only(JOB_FILE), {}))
    if withdraw:
        register.withdraw(names)
        emit({"withdrawn": names}) if as_json else say(f"Withdrawn: {', '.join(names)}.")
        return
    lines = {each.name: each.line for each in register.invite(names, 3600 * hours)}
    if as_json:
        emit({"invitations": lines})
        return
    for name, line in lines.items():
        tell(f"\nFor {name}:")
        print(line, flush=True)
    tell("\nSend each its own line, privately. It runs: fedrobust join LINE --data ITS_ROWS")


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
    from fedrobust.runtimes.node.settings import MEMBER_FILE, PEER_FILE, load_own_file

    def consent(roster: "Roster", has_signed_another: bool) -> None:
        changes = _changes(roster)
        _tell_roster(roster)
        if has_signed_another:
            tell("You have signed another proposal for this version. Two can fork the roster.")
            _confirm("Have the others confirmed that it was withdrawn?", agreed=False)
        if fingerprint and changes != [(fingerprint.strip().lower(), "joins")]:
            raise InputError(
                f"The proposal is not only that {quote(fingerprint)} joins. Nothing was signed."
            )
        _confirm(
            "Is that the fingerprint that they gave you? Sign?", agreed=yes or bool(fingerprint)
        )

    settings = load_own_file(folder or _only(MEMBER_FILE, PEER_FILE))
    roster, signed = approval.approve(settings, key, consent)
    proposal = roster.proposal
    missing = roster.voters.quorum - len(proposal.signers(roster.voters)) if proposal else 0
    if as_json:
        emit({"signed": signed, "version": roster.latest.number, "missing": missing})
        return
    more = f" The next needs {missing} more signature(s)." * bool(missing)
    say("Signed." if signed else "Nothing awaits your signature.")
    say(f"Version {roster.latest.number} of the roster is in force.{more}")


@dataclass(frozen=True)
class Questions:
    """``join``'s questions, on the terminal."""

    yes: bool

    def to_terms(self, job: "Job", revision: str, others: list[str]) -> None:
        from fedrobust.settings import given

        if job.schedule.mode == "gossip":
            readers = "every other member"
        else:
            readers = "the coordinator, and to other members only if you set policy.share_updates"
        settings = {"rounds": job.rounds, "defence.rule": job.defence.rule} | given(job)
        tell(f"Model:    {job.model.name}, at {revision}")
        tell(f"Members:  you, {', '.join(others) or 'and nobody else yet'}")
        tell(f"Your rows stay here. Your updates, which can reveal rows, go to {readers}.")
        tell("Settings, of which the rest are defaults or follow from the model:")
        for key, value in settings.items():
            if key not in ("model.name", "model.revision"):
                tell(f"  {key} = {value!r}")
        _confirm("Join?", agreed=self.yes)

    def to_roster(self, roster: "Roster") -> None:
        _tell_roster(roster)
        _confirm("Are these the fingerprints that they gave you?", agreed=self.yes)


def _tell_roster(roster: "Roster") -> None:
    shown = roster.proposal or roster.latest
    tell(f"Version {shown.number} of the roster:")
    for card, change in roster.changes():
        tell(f"  {card.fingerprint}  {card.name}  {change}".rstrip())
    if host := shown.coordinator:
        tell(f"  {host.fingerprint}  {host.name}, which coordinates")


def _changes(roster: "Roster") -> list[tuple[str, str]]:
    return [(card.fingerprint, change) for card, change in roster.changes() if change]


def _confirm(question: str, *, agreed: bool) -> None:
    if agreed:
        return
    print(f"{question} [y/N] ", end="", file=sys.stderr, flush=True)
    if not (answer := sys.stdin.readline()):
        raise InputError("There was nobody to ask. Run it on a terminal, or pass --yes.")
    if answer.strip().lower() not in ("y", "yes"):
        raise InputError("You did not agree, so nothing was signed. The same command asks again.")


def _only(*names: str) -> Path:
    """The one such file here, or else in a folder here."""
    for pattern in ("{}", "*/{}"):
        match [path for name in names for path in Path().glob(pattern.format(name))]:
            case [path]:
                return path
    raise InputError(f"There is no {names[0]} here, or there are several. Name the folder.")
