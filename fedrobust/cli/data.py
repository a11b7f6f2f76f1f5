"""``fedrobust data``."""

import sys
import time
from collections.abc import Iterable, Iterator
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from fedrobust.cli.options import File, Json, Overwrite, Preferences, Prompt, Response, SkipBad
from fedrobust.cli.output import emit, say, table
from fedrobust.data.reader import read_samples
from fedrobust.data.rows import Reading
from fedrobust.data.samples import require_json_lines_name
from fedrobust.outputs import output_file
from fedrobust.training.settings import DEFAULT_MAX_LENGTH, DEFAULT_MODEL

if TYPE_CHECKING:
    from fedrobust.data.samples import Sample

app = typer.Typer(no_args_is_help=True, help="Check and convert instruction data.")

_SHOWN_CHARACTERS = 600
_LOG_SECONDS = 5


@app.command()
def check(
    file: File,
    test: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Count this file's prompts found in FILE.")
    ] = None,
    model: Annotated[
        str, typer.Option(help="Whose tokenizer and template to use.")
    ] = DEFAULT_MODEL,
    max_length: Annotated[
        int, typer.Option(min=16, help="The most tokens in a sequence.")
    ] = DEFAULT_MAX_LENGTH,
    show: Annotated[int, typer.Option(min=0, help="Which sample to show, counting from 0.")] = 0,
    preferences: Preferences = False,
    prompt: Prompt = None,
    response: Response = None,
    skip_bad: SkipBad = False,
    as_json: Json = False,
) -> None:
    """Count samples, tokens and duplicates, and show which tokens would be trained."""

    def read(
        path: Path, reading: Reading | None = None, split: str = "train"
    ) -> Iterator["Sample"]:
        columns: dict[str, Any] = {"prompt": prompt, "response": response, "skip_bad": skip_bad}
        return read_samples(path, **columns, reading=reading, preferences=preferences, split=split)

    reading, tested = Reading(), Reading()
    for rows in [read(file, reading), *([read(test, tested, "test")] if test else [])]:
        for _ in _counted(rows, "Read"):  # a broken row is found before a slow import
            pass
    reading.notes += tested.notes
    if tested.skipped:
        reading.notes.append(f"{test}: skipped {tested.skipped} broken row(s).")

    from fedrobust.data.survey import survey
    from fedrobust.data.tokens import Encoder
    from fedrobust.training.tokenizers import load_tokenizer

    samples = _counted(read(file), "Tokenised", reading.samples)
    held_out = read(test, split="test") if test else None
    found = survey(samples, held_out, Encoder(load_tokenizer(model)), max_length, show)
    reading.notes += found.pop("notes")
    if as_json:
        emit(asdict(reading) | found)
    else:
        _describe_reading(reading)
        _describe_survey(found)


@app.command()
def convert(
    file: File,
    out: Annotated[Path, typer.Option(metavar="F.jsonl", help="The file to write.")],
    overwrite: Overwrite = False,
    preferences: Preferences = False,
    prompt: Prompt = None,
    response: Response = None,
    skip_bad: SkipBad = False,
    as_json: Json = False,
) -> None:
    """Write one {"messages": [...]} a line. Nothing is written unless all of it can be."""
    require_json_lines_name(out)
    output = output_file(out, inputs=[file], sources=[file], overwrite=overwrite)
    reading = Reading()
    columns: dict[str, Any] = {"prompt": prompt, "response": response, "skip_bad": skip_bad}
    samples = read_samples(file, **columns, reading=reading, preferences=preferences)
    with output.writing() as written:
        for sample in _counted(samples, "Converted"):
            written.write(f"{sample.to_json()}\n".encode())
    if as_json:
        emit(asdict(reading) | {"out": str(out)})
    else:
        _describe_reading(reading)
        say(f"Wrote {out}")


def _counted(samples: Iterable["Sample"], verb: str, total: int = 0) -> Iterator["Sample"]:
    began = logged = time.monotonic()
    for count, sample in enumerate(samples, 1):
        yield sample
        if (now := time.monotonic()) - logged > _LOG_SECONDS:
            left = f", about {(now - began) * (total / count - 1):.0f} s left" if total else ""
            print(f"{verb} {count:,} samples{left}", file=sys.stderr)
            logged = now


def _describe_reading(reading: Reading) -> None:
    shapes = ", ".join(reading.shapes)
    say(f"{reading.samples:,} samples from {reading.rows:,} rows ({shapes}).")
    if reading.skipped:
        say(f"Skipped {reading.skipped:,} broken row(s):")
    for line in (*reading.problems, *reading.notes):
        say(f"  {line}")


def _describe_survey(found: dict[str, Any]) -> None:
    say()
    table(
        ["Tokens in a sample", "Least", "Median", "95%", "Most", "Total"],
        (
            [label, *(f"{value:,}" for value in found[key].values())]
            for key, label in (("tokens", "All"), ("trained_tokens", "Trained"))
        ),
    )
    say(f"\nExact duplicates: {found['duplicates']:,}.")
    say(f"Prompts that recur with another answer or spelling: {found['repeated_prompts']:,}.")
    cut = found["cut"]
    windows = f" They become {cut['windows']:,} windows, which keep every answer token."
    say(
        f"Samples over {cut['max_length']} tokens: {cut['samples']:,}."
        + windows * bool(cut["samples"])
    )
    if overlap := found["overlap"]:
        say(f"Test prompts also here: {overlap['in_training']:,} of {overlap['test_samples']:,}.")
    if found["template"] == "fallback":
        say("The model has no chat template, so the fallback is used.")
    say(f"\nSample {found['example']['sample']}, with its trained tokens between >>> and <<<:\n")
    spans = found["example"]["spans"]
    say("".join(f">>>{_short(s['text'])}<<<" if s["trained"] else _short(s["text"]) for s in spans))


def _short(text: str) -> str:
    half = _SHOWN_CHARACTERS // 2
    return text if len(text) <= _SHOWN_CHARACTERS else f"{text[:half]} [...] {text[-half:]}"
