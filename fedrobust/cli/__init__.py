"""The ``fedrobust`` command. Each command imports what it needs only when it runs."""

import sys
from typing import Annotated

import typer

from fedrobust import __version__
from fedrobust.cli import (
    audit,
    data,
    demo,
    deploy,
    distil,
    doctor,
    enrol,
    env,
    listing,
    merge,
    org,
    roster,
    runs,
    screen,
    simulate,
    use,
)
from fedrobust.cli.output import complain
from fedrobust.cli.process import tune_process
from fedrobust.errors import FedrobustError, InputError

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)
for command in (
    *(demo.demo, simulate.simulate, simulate.compare, use.ask, use.evaluate, use.export),
    *(merge.merge, screen.screen, audit.audit, audit.rollback),
    *(distil.spot_check, distil.distil),
    *(deploy.rehearse, enrol.init, enrol.invite, deploy.serve, deploy.join, enrol.approve),
    *(deploy.peer, org.certificate),
    *(runs.status, runs.report, runs.verify, doctor.doctor),
):
    app.command()(command)
app.command("list")(listing.listing)
for name, group in {"data": data, "env": env, "org": org, "roster": roster}.items():
    app.add_typer(group.app, name=name)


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
