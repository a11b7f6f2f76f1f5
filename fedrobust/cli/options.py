"""The arguments and options that several commands share, as types for Typer.

    def verify(run: Run, as_json: Json = False) -> None: ...

Unless its type spells out a flag, an option is named after the command's parameter.
"""

from pathlib import Path
from typing import Annotated, Any

import typer

from fedrobust.settings import Settings, parse_override

# Runs and models
Run = Annotated[Path, typer.Argument(metavar="RUN", help="A run folder.")]
Out = Annotated[Path, typer.Option(metavar="DIR", help="The folder to write, or to resume.")]
Overrides = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="KEY=VALUE", help="Set a key, such as attack.name=alie."),
]
BaseModel = Annotated[
    str | None, typer.Option(metavar="M", help="The base model, if not the one named.")
]

# Data files
File = Annotated[Path, typer.Argument(metavar="FILE", help="A data file or a folder of them.")]
Prompt = Annotated[str | None, typer.Option(metavar="COL", help="The prompt's column.")]
Response = Annotated[str | None, typer.Option(metavar="COL", help="The answer's column.")]
Preferences = Annotated[
    bool,
    typer.Option(
        "--preferences", help="Keep rejected answers and rows labelled bad, as a run does."
    ),
]
SkipBad = Annotated[bool, typer.Option("--skip-bad", help="Count broken rows and go on.")]

# Networks
Authority = Annotated[
    Path | None,
    typer.Option(metavar="FILE", help="Your company's certificate, as PEM, if it inspects TLS."),
]

# Output and confirmation
Json = Annotated[bool, typer.Option("--json", help="Print one JSON document instead.")]
Overwrite = Annotated[bool, typer.Option("--overwrite", help="Replace an output that exists.")]
Yes = Annotated[bool, typer.Option("--yes", "-y", help="Agree without being asked.")]


def parse_overrides(overrides: list[str] | None, schema: type[Settings]) -> dict[str, Any]:
    """Parse each ``--set KEY=VALUE``. ``schema`` gives the type of each key's value."""
    return dict(parse_override(text, schema) for text in overrides or ())
