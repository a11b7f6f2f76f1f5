"""``fedrobust roster``."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from fedrobust.cli.options import Json
from fedrobust.cli.output import emit, say, table

if TYPE_CHECKING:
    from fedrobust.identity.roster import Roster

app = typer.Typer(no_args_is_help=True, help="Agree on who the members are.")

File = Annotated[
    Path, typer.Argument(metavar="ROSTER", help="The roster, which is changed in place.")
]
CardFile = Annotated[Path, typer.Argument(metavar="CARD", help="A card.json from `org init`.")]


@app.command()
def propose(
    cards: Annotated[list[Path], typer.Argument(metavar="CARD...", help="Each member's card.")],
    coordinator: Annotated[
        Path | None, typer.Option(metavar="CARD", help="The coordinator's card. Gossip needs none.")
    ] = None,
    out: Annotated[Path, typer.Option(metavar="ROSTER")] = Path("roster.json"),
    as_json: Json = False,
) -> None:
    """Draw up the first roster, for its members to sign."""
    from fedrobust.identity import amendments

    _describe(amendments.propose(out, coordinator, cards), as_json)


@app.command()
def admit(file: File, card: CardFile, as_json: Json = False) -> None:
    """Propose a new organisation."""
    from fedrobust.identity import amendments

    _describe(amendments.admit(file, card), as_json)


@app.command()
def revoke(
    file: File, name: Annotated[str, typer.Argument(metavar="NAME")], as_json: Json = False
) -> None:
    """Propose that an organisation leaves."""
    from fedrobust.identity import amendments

    _describe(amendments.revoke(file, name), as_json)


@app.command()
def rotate(file: File, card: CardFile, as_json: Json = False) -> None:
    """Propose an organisation's new keys, or its new set of nodes."""
    from fedrobust.identity import amendments

    _describe(amendments.rotate(file, card), as_json)


@app.command()
def sign(
    file: File,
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
def show(file: Annotated[Path, typer.Argument(metavar="ROSTER")], as_json: Json = False) -> None:
    """Check every signature, and show the members and any proposal."""
    from fedrobust.identity.documents import read_roster

    _describe(read_roster(file, in_force=False), as_json)


def _describe(roster: "Roster", as_json: bool) -> None:
    shown = roster.proposal or roster.latest
    rows = [[c.name, len(c.nodes), c.fingerprint, change] for c, change in roster.changes()]
    signers = shown.signers(roster.voters) if roster.proposal else []
    missing = roster.voters.quorum - len(signers) if roster.proposal else 0
    if as_json:
        members = [
            dict(zip(("name", "nodes", "fingerprint", "change"), r, strict=True)) for r in rows
        ]
        proposal = roster.proposal and {"id": shown.id, "signed": signers, "missing": missing}
        emit({"version": len(roster.versions), "organisations": members, "proposal": proposal})
        return
    table(["Organisation", "Nodes", "Fingerprint", "Proposed"], rows)
    host = shown.coordinator
    say(f"\nCoordinator: {f'{host.name}, {host.fingerprint}' if host else 'none, for gossip'}")
    if roster.versions:
        say(f"Version {roster.latest.number} is in force, with id {roster.latest.id[:32]}.")
    if roster.proposal:
        so_far = f" So far: {', '.join(signers)}." if signers else ""
        say(f"Version {shown.number} needs {missing} more to run `fedrobust roster sign`.{so_far}")
