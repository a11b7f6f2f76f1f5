"""The commands that make keys.

``fedrobust org init`` makes an organisation's keys and its card. ``fedrobust certificate`` makes
the coordinator's TLS certificate. Imports are inside the commands, so that ``--help`` stays quick.
"""

from pathlib import Path
from typing import Annotated

import typer

from fedrobust.cli.options import Json
from fedrobust.cli.output import print_json, say

app = typer.Typer(no_args_is_help=True, help="Make an organisation's keys.")

KeyFolder = Annotated[Path, typer.Option(metavar="DIR", help="The folder for its keys.")]


@app.command()
def init(
    name: Annotated[str, typer.Argument(metavar="NAME", help="Its name in the roster.")],
    out: KeyFolder = Path("keys"),
    nodes: Annotated[
        int | None, typer.Option(help="How many machines it trains on. At first, 1.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Make any keys that are missing, and the card to send to the others."""
    from fedrobust.identity import keyring

    card = keyring.initialise(out, name, nodes)
    path = out / keyring.CARD
    if as_json:
        print_json({"card": str(path), "fingerprint": card.fingerprint})
    else:
        say(f"Send {path} to whoever draws up the roster, and keep the .key files to yourself.")
        say(f"Tell the others its fingerprint by another channel: {card.fingerprint}")


def certificate(
    hosts: Annotated[
        list[str] | None,
        typer.Argument(metavar="[HOST]...", help="What members dial. Leave out to renew."),
    ] = None,
    out: Annotated[Path, typer.Option(metavar="DIR", help="The folder to write.")] = Path("tls"),
    days: Annotated[int, typer.Option(min=1, max=3000, help="How long it is valid.")] = 90,
    as_json: Json = False,
) -> None:
    """Issue or renew the coordinator's TLS certificate."""
    from fedrobust.identity import certificates

    expiry = certificates.issue(out, hosts or (), days)
    authority = out / certificates.AUTHORITY
    if as_json:
        print_json({"authority": str(authority), "expires": expiry.isoformat()})
    else:
        say(f"{out / certificates.CERTIFICATE} is valid until {expiry:%Y-%m-%d}.")
        say(f"Members need {authority}, which a renewal does not change.")
