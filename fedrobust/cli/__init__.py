"""The ``fedrobust`` command. Each command imports what it needs only when it runs."""

import sys
from typing import Annotated

import typer

from fedrobust import __version__
from fedrobust.cli import (
    audit,
    compare,
    data,
    demo,
    deploy,
    env,
    listing,
    merge,
    org,
    report,
    roster,
    screen,
    simulate,
    status,
    use,
    verify,
)
from fedrobust.cli.output import complain
from fedrobust.cli.process import tune_process
from fedrobust.errors import FedrobustError, InputError

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)
app.command()(demo.demo)
app.command()(simulate.simulate)
app.command()(compare.compare)
app.command()(use.ask)
app.command()(use.evaluate)
app.command()(use.export)
app.command()(merge.merge)
app.command()(screen.screen)
app.command()(audit.audit)
app.command()(audit.rollback)
app.command()(deploy.rehearse)
app.command()(deploy.serve)
app.command()(deploy.join)
app.command()(deploy.peer)
app.command()(org.certificate)
app.command()(status.status)
app.command()(report.report)
app.command()(verify.verify)
app.command("list")(listing.listing)
app.add_typer(data.app, name="data")
app.add_typer(env.app, name="env")
app.add_typer(org.app, name="org")
app.add_typer(roster.app, name="roster")


def _version(asked: bool) -> None:
    if asked:
        print(f"fedrobust {__version__}")
        raise typer.Exit


@app.callback()
def _about(
    version: Annotated[
        bool, typer.Option("--version", callback=_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """Tune one language model together, while some members lie.

    Exit status: 0 done, 1 a write or a worker failed, 2 bad input, 3 a check found something.
    """


def main(arguments: list[str] | None = None) -> None:
    tune_process()
    try:
        app(arguments, prog_name="fedrobust")
    except FedrobustError as error:
        complain(str(error))
        sys.exit(2 if isinstance(error, InputError) else 1)
