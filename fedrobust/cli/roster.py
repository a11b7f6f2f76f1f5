"""The ``fedrobust roster`` commands, with which organisations agree on who the members are.

Each command calls ``identity/amendments.py``, and prints the roster that results. Imports are
inside the commands, so that ``--help`` stays quick.
"""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from fedrobust.cli.options import Json
from fedrobust.cli.output import print_json, say, table

if TYPE_CHECKING:
    from fedrobust.identity.roster import Roster

app = typer.Typer(no_args_is_help=True, help="Agree on who the members are.")

RosterFile = Annotated[
    Path, typer.Argument(metavar="ROSTER", help="The roster, which is changed in place.")
]
CardFile = Annotated[Path, typer.Argument(metavar="CARD", help="A card.json from `org init`.")]


@app.command()
def propose(
    cards: Annotated[list[Path], typer.Argument(metavar="CARD...", help="Each member's card.")],
    coordinator: Annotated[
        Path | None, typer.Option(metavar="CARD", help="The coordinator's card. Gossip needs none.")
    ] = None,
    second_server: Annotated[
        Path | None, typer.Option(metavar="CARD", help="Its card, for privacy.hide_updates.")
    ] = None,
    out: Annotated[Path, typer.Option(metavar="ROSTER", help="The file to write.")] = Path(
        "roster.json"
    ),
    as_json: Json = False,
) -> None:
    """Draw up the first roster, for its members to sign."""
    from fedrobust.identity import amendments

    _describe(amendments.propose(out, coordinator, cards, second_server), as_json)


@app.command()
def admit(file: RosterFile, card: CardFile, as_json: Json = False) -> None:
    """Propose a new organisation."""
    from fedrobust.identity import amendments

    _describe(amendments.admit(file, card), as_json)


@app.command()
def revoke(
    file: RosterFile,
    name: Annotated[str, typer.Argument(metavar="NAME", help="The organisation that leaves.")],
    as_json: Json = False,
) -> None:
    """Propose that an organisation leaves."""
    from fedrobust.identity import amendments

    _describe(amendments.revoke(file, name), as_json)


@app.command()
def rotate(file: RosterFile, card: CardFile, as_json: Json = False) -> None:
    """Propose an organisation's new keys, or its new set of nodes."""
    from fedrobust.identity import amendments

    _describe(amendments.rotate(file, card), as_json)


@app.command()
def sign(
    file: RosterFile,
    key: Annotated[
        Path, typer.Option(metavar="DIR", help="Your organisation.key, or its folder.")
    ] = Path("keys"),
    replace: Annotated[
        bool, typer.Option("--replace", help="Your earlier signature is on a withdrawn proposal.")
    ] = False,
    as_json: Json = False,
) -> None:
    """Sign the proposal. Read it first, with `roster show`."""
    from fedrobust.identity import amendments

    _describe(amendments.sign(file, key, replace=replace), as_json)


@app.command()
def show(
    file: Annotated[Path, typer.Argument(metavar="ROSTER", help="The roster's file.")],
    as_json: Json = False,
) -> None:
    """Check every signature, and show the members and any proposal."""
    from fedrobust.identity.documents import read_roster

    _describe(read_roster(file, in_force=False), as_json)


def _describe(roster: "Roster", as_json: bool) -> None:
    """Print the members, and how many signatures any proposal still needs."""
    newest_version = roster.proposal or roster.latest
    members = [
        {
            "name": card.name,
            "nodes": len(card.nodes),
            "fingerprint": card.fingerprint,
            "change": change,
        }
        for card, change in roster.changes()
    ]
    signers: list[str] = []
    missing = 0
    proposal = None
    if roster.proposal:
        signers = roster.proposal.signers(roster.voters)
        missing = roster.voters.quorum - len(signers)
        proposal = {"id": roster.proposal.id, "signed": signers, "missing": missing}
    if as_json:
        print_json(
            {"version": len(roster.versions), "organisations": members, "proposal": proposal}
        )
        return

    rows = [list(member.values()) for member in members]
    table(["Organisation", "Nodes", "Fingerprint", "Proposed"], rows)
    coordinator = newest_version.coordinator
    if coordinator:
        say(f"\nCoordinator: {coordinator.name}, {coordinator.fingerprint}")
    else:
        say("\nCoordinator: none, as in gossip or a Flower app")
    second_server = newest_version.second_server
    if second_server:
        say(f"Second server: {second_server.name}, {second_server.fingerprint}")
    if roster.versions:
        say(f"Version {roster.latest.number} is in force, with id {roster.latest.id[:32]}.")
    if roster.proposal:
        so_far = f" So far: {', '.join(signers)}." if signers else ""
        number = roster.proposal.number
        say(f"Version {number} needs {missing} more to run `fedrobust roster sign`.{so_far}")
