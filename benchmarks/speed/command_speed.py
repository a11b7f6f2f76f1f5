"""Time every command and Python call on a small and a large input, beside the plain way."""

import json
import os
import re
import shlex
import shutil
from contextlib import chdir
from pathlib import Path
from typing import NamedTuple

from huggingface_hub.constants import HF_HOME

from benchmarks.common.adapters import make_adapters
from benchmarks.common.measuring import ROOT, RUNS, SHARED_DATA, publish, run_python, table
from fedrobust import files
from fedrobust.lora.publishing import folder_files, plain_config
from fedrobust.training.settings import DEFAULT_MODEL

FOLDER = RUNS / "command-speed"
FOUND_SOMETHING = 3
"""The exit status of a check that has run to its end, and has a finding."""

METHOD = """\
Each figure is the processor's seconds for a new process, so it includes Python's start, the imports
and loading the model. For a Python call that is `python -c`. The model is SmolLM2-135M-Instruct,
and its rows are from Disfl-QA. Commands that only read a file get Banking77. The plain ways are in
`plain_commands.py`.

A row with no large input got only the small one. A Python call does the same work as its command.
A row with no plain way has no usual counterpart, or has a page of its own:
[simulate](simulator-speed.md), [export](export-speed.md), [aggregate](rule-speed.md), and
[serve and join](../deployment/round-overhead.md). `demo` is [a simulation](../learning/demo.md)."""


class Size(NamedTuple):
    """The inputs of one column. A field's name in braces stands for its value in a ``Case``."""

    file_rows: int
    rows: int
    members: int
    rounds: int
    tokens: int
    episodes: int
    budget: float


SMALL = Size(file_rows=100, rows=24, members=4, rounds=1, tokens=8, episodes=4, budget=0.02)
LARGE = Size(file_rows=10_000, rows=200, members=8, rounds=6, tokens=128, episodes=200, budget=0.2)

SCENARIO = """\
rounds = {rounds}
members.count = {members}
attack.name = "none"
data = {{ train = "rows.jsonl", test = "test.jsonl" }}
lora.top_layers = 4
train.steps = 1
defence = {{ distil = false, screen = false }}
"""
MATRIX = """\
scenario = "scenario.toml"
attacks = ["sign_flip"]
defences = ["mean"]
"""
TEAM = """\
acme.policy = "expert"
bolt.policy = "expert"
cask.policy = "expert"
"""
ADAPTED_MODULES = [(576, 576), (192, 576), (576, 576), (576, 1536)] * 30
"""For `merge`: the default modules of all of SmolLM2-135M's layers, as (outputs, inputs)."""
STORY = "Tell me a long story."


class Case(NamedTuple):
    """One row of the table. Cases run in order, and use what earlier ones wrote."""

    command: str
    """The words after `fedrobust`, or a Python call with `fedrobust.` in it."""
    depends_on: str = ""
    """What the work grows with. Without that, it gets only the small input."""
    plain: str = ""
    """A function of ``plain_commands.py``, and its arguments."""


RUN = "{members} members, {rounds} round(s)"
CASES = [
    Case("--help"),
    Case("list"),
    Case("data check file.csv", "{file_rows:,} rows"),
    Case("data convert file.csv --out a.jsonl", "{file_rows:,} rows", "convert file.csv b.jsonl"),
    Case("list(fedrobust.read_samples('file.csv'))", "{file_rows:,} rows"),
    Case("simulate scenario.toml --out run", RUN),
    Case("fedrobust.simulate('scenario.toml', 'run2')"),
    Case("compare matrix.toml --out matrix"),
    Case("fedrobust.compare('matrix.toml', 'matrix2')"),
    Case("status run", RUN),
    Case("report run", RUN),
    Case("verify run --replay", RUN),
    Case("rollback run --to 0 --out repaired"),
    Case("fedrobust.rollback('run', 'repaired2', to=0)"),
    Case(
        f"ask run/adapter '{STORY}' --max-tokens {{tokens}}",
        "up to {tokens} tokens",
        "answer run/adapter story.jsonl {tokens}",
    ),
    Case(
        "evaluate run/adapter --data rows.jsonl", "{rows} rows", "answer run/adapter rows.jsonl 48"
    ),
    Case(
        "spot-check run/adapter --prompts rows.jsonl --max-tokens 48 --out sheet.csv",
        "{rows} rows",
        "answer run/adapter rows.jsonl 48",
    ),
    Case("distil run/adapter --prompts rows.jsonl --max-tokens 48 --out student", "{rows} rows"),
    Case("screen rows.jsonl --out kept.jsonl", "{rows} rows"),
    Case("fedrobust.screen('rows.jsonl')"),
    Case("audit run --data test.jsonl --budget {budget}", "a budget of {budget}"),
    Case("fedrobust.audit('run', data='test.jsonl', budget={budget})"),
    Case("export run/adapter --out exported"),
    Case("merge {adapters} --out merged", "{members} adapters", "merge mean {adapters}"),
    Case("doctor HuggingFaceTB/SmolLM2-135M-Instruct"),
    Case("env list"),
    Case("env rollout research --episodes {episodes} --out e.jsonl", "{episodes} episodes"),
    Case("fedrobust.rollout('research', episodes={episodes})", "{episodes} episodes"),
    Case(
        "env rollout research --team team.toml --episodes {episodes} --out team.jsonl",
        "{episodes} episodes",
    ),
    Case("env turns team.jsonl --out turns.jsonl", "{episodes} episodes"),
    Case("env verify research e.jsonl", "{episodes} episodes"),
    Case("init hub --address 127.0.0.1:8443"),
    Case("invite acme bolt --federation hub"),
    Case("certificate hub.example"),
    Case("org init acme --out acme"),
    Case("roster propose acme/card.json --coordinator hub/keys/card.json"),
    Case("roster sign roster.json --key acme"),
    Case("roster show roster.json"),
    Case("rehearse scenario.toml --out served"),
    Case("rehearse scenario.toml --set schedule.mode=gossip --out peers"),
]


def write_inputs(size: Size) -> None:
    def copy_lines(source: str, name: str, count: int) -> None:
        lines = (SHARED_DATA / source).read_text().splitlines(keepends=True)
        Path(name).write_text("".join(lines[:count]))

    copy_lines("banking77/train.csv", "file.csv", size.file_rows + 1)
    copy_lines("consortium/speech/train.jsonl", "rows.jsonl", size.rows)
    copy_lines("consortium/speech/test.jsonl", "test.jsonl", 24)
    Path("story.jsonl").write_text(f'{{"prompt": "{STORY}"}}')
    Path("scenario.toml").write_text(SCENARIO.format(**size._asdict()))
    Path("team.toml").write_text(TEAM)
    Path("matrix.toml").write_text(MATRIX)
    _, adapters = make_adapters(size.members, ADAPTED_MODULES, rank=8)
    for member, adapter in enumerate(adapters):
        adapter = {f"base_model.model.{key}": factor for key, factor in adapter.items()}
        config = plain_config(adapter, 2.0, DEFAULT_MODEL)
        files.write_all(Path(f"adapter-{member}"), folder_files(config, adapter))


def time_case(case: Case, size: Size) -> list[object]:
    """The cells for one size: the input, fedrobust's seconds, and the plain way's."""
    values = size._asdict()
    values["adapters"] = " ".join(f"adapter-{member}" for member in range(size.members))
    command = case.command.format(**values)
    shutil.rmtree(FOLDER / "cache", ignore_errors=True)  # screening must not find its last result
    if "fedrobust." in command:
        process = run_python("-c", f"import fedrobust; {command}")
    else:
        process = run_python("-m", "fedrobust", *shlex.split(command), allowed=FOUND_SOMETHING)
    plain_seconds = None
    if case.plain:
        function, *arguments = case.plain.format(**values).split()
        code = f"from benchmarks.speed.plain_commands import {function}; {function}(*{arguments})"
        plain_seconds = run_python("-c", code).cpu_seconds
    return [case.depends_on.format(**values), process.cpu_seconds, plain_seconds]


def label(case: Case) -> str:
    call = re.search(r"fedrobust\.\w+", case.command)
    if call:
        return f"`{call.group()}`"
    words = case.command.split()
    if words[0] == "rehearse":
        return "`rehearse`: `peer`" if "peers" in words else "`rehearse`: `serve` and `join`"
    if "--team" in words:
        return "`env rollout --team`"
    has_subcommand = words[0] in ("data", "env", "org", "roster")
    return f"`{' '.join(words[: 2 if has_subcommand else 1])}`"


def measure(name: str, size: Size) -> dict[str, list[object]]:
    """Each case's cells, by its command. They are saved as they come, so a run can resume."""
    folder = FOLDER / name
    saved = folder / "cells.json"
    folder.mkdir(parents=True, exist_ok=True)
    cells = json.loads(saved.read_text()) if saved.exists() else {}
    with chdir(folder):
        write_inputs(size)
        for case in CASES:
            if case.command not in cells and (size is SMALL or case.depends_on):
                cells[case.command] = time_case(case, size)
                saved.write_text(json.dumps(cells))
    return cells


def main() -> None:
    os.environ["PYTHONPATH"] = str(ROOT)
    os.environ["HF_HOME"] = HF_HOME
    os.environ["XDG_CACHE_HOME"] = str(FOLDER / "cache")
    small = measure("small", SMALL)
    large = measure("large", LARGE)
    rows = [
        [label(case), *small[case.command], *large.get(case.command, [None] * 3)] for case in CASES
    ]
    header = ["", "Small", "Seconds", "Plain", "Large", "Seconds", "Plain"]
    publish("command-speed", "The speed of every command", METHOD, table(header, rows))
    shutil.rmtree(FOLDER)


if __name__ == "__main__":
    main()
