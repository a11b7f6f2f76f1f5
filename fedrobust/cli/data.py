"""The commands ``fedrobust data check`` and ``fedrobust data convert``."""

import sys
import time
from collections.abc import Iterable, Iterator
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import typer

from fedrobust.cli.options import File, Json, Overwrite, Preferences, Prompt, Response, SkipBad
from fedrobust.cli.output import print_json, say, table
from fedrobust.data.reader import read_samples
from fedrobust.data.rows import Reading
from fedrobust.data.samples import Sample, require_json_lines_name
from fedrobust.outputs import output_file
from fedrobust.training.settings import DEFAULT_MAX_LENGTH, DEFAULT_MODEL

app = typer.Typer(no_args_is_help=True, help="Check and convert instruction data.")

_MAX_SPAN_CHARACTERS = 600
_PROGRESS_INTERVAL_SECONDS = 5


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
    read = partial(
        read_samples, prompt=prompt, response=response, skip_bad=skip_bad, preferences=preferences
    )

    # Read everything once first, so that a broken row is found before the slow imports below.
    reading = Reading()
    _read_to_end(read(file, reading=reading))
    if test:
        test_reading = Reading()
        _read_to_end(read(test, reading=test_reading, split="test"))
        reading.notes += test_reading.notes
        if test_reading.skipped:
            reading.notes.append(f"{test}: skipped {test_reading.skipped} broken row(s).")

    from fedrobust.data.survey import survey
    from fedrobust.data.tokens import Encoder
    from fedrobust.training.tokenizers import load_tokenizer

    samples = _with_progress(read(file), "Tokenised", total=reading.samples)
    test_samples = read(test, split="test") if test else None
    counts = survey(samples, test_samples, Encoder(load_tokenizer(model)), max_length, show)
    reading.notes += counts.pop("notes")
    if as_json:
        print_json(asdict(reading) | counts)
    else:
        _print_reading(reading)
        _print_counts(counts)
        _print_example(counts["example"])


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
    samples = read_samples(
        file,
        prompt=prompt,
        response=response,
        skip_bad=skip_bad,
        reading=reading,
        preferences=preferences,
    )
    with output.writing() as out_file:
        for sample in _with_progress(samples, "Converted"):
            out_file.write(f"{sample.to_json()}\n".encode())
    if as_json:
        print_json(asdict(reading) | {"out": str(out)})
    else:
        _print_reading(reading)
        say(f"Wrote {out}")


def _read_to_end(samples: Iterable[Sample]) -> None:
    for _ in _with_progress(samples, "Read"):
        pass


def _with_progress(samples: Iterable[Sample], verb: str, total: int = 0) -> Iterator[Sample]:
    """Yield the samples, and every few seconds print their count on standard error.

    With a ``total``, also print how long the rest will take.
    """
    started = time.monotonic()
    last_printed = started
    for count, sample in enumerate(samples, 1):
        yield sample
        now = time.monotonic()
        if now - last_printed > _PROGRESS_INTERVAL_SECONDS:
            line = f"{verb} {count:,} samples"
            if total:
                seconds_left = (now - started) * (total / count - 1)
                line += f", about {seconds_left:.0f} s left"
            print(line, file=sys.stderr)
            last_printed = now


def _print_reading(reading: Reading) -> None:
    shapes = ", ".join(reading.shapes)
    say(f"{reading.samples:,} samples from {reading.rows:,} rows ({shapes}).")
    if reading.skipped:
        say(f"Skipped {reading.skipped:,} broken row(s):")
    for line in (*reading.problems, *reading.notes):
        say(f"  {line}")


def _print_counts(counts: dict[str, Any]) -> None:
    """Print the document that ``survey`` returns, except for its example."""
    say()
    all_tokens = [f"{length:,}" for length in counts["tokens"].values()]
    trained_tokens = [f"{length:,}" for length in counts["trained_tokens"].values()]
    table(
        ["Tokens in a sample", "Least", "Median", "95%", "Most", "Total"],
        [["All", *all_tokens], ["Trained", *trained_tokens]],
    )
    say(f"\nExact duplicates: {counts['duplicates']:,}.")
    say(f"Prompts that recur with another answer or spelling: {counts['repeated_prompts']:,}.")

    too_long = counts["cut"]
    line = f"Samples over {too_long['max_length']} tokens: {too_long['samples']:,}."
    if too_long["samples"]:
        line += f" They become {too_long['windows']:,} windows, which keep every answer token."
    say(line)

    overlap = counts["overlap"]
    if overlap:
        say(f"Test prompts also here: {overlap['in_training']:,} of {overlap['test_samples']:,}.")
    if counts["template"] == "fallback":
        say("The model has no chat template, so the fallback is used.")


def _print_example(example: dict[str, Any]) -> None:
    say(f"\nSample {example['sample']}, with its trained tokens between >>> and <<<:\n")
    parts = []
    for span in example["spans"]:
        text = _shorten(span["text"])
        parts.append(f">>>{text}<<<" if span["trained"] else text)
    say("".join(parts))


def _shorten(text: str) -> str:
    if len(text) <= _MAX_SPAN_CHARACTERS:
        return text
    half = _MAX_SPAN_CHARACTERS // 2
    return f"{text[:half]} [...] {text[-half:]}"
