"""The page of `benchmarks.learning.keeping`."""

from collections import defaultdict
from collections.abc import Sequence
from statistics import fmean
from typing import Any

from benchmarks.common.cells import Results
from benchmarks.common.measuring import publish, table

Members = Sequence[dict[str, Any]]
"""The results of some members in one run."""

METHOD = """\
Default settings and SmolLM2-135M-Instruct, unless a row names another model. Scores run from 0 to
1, on greedy answers to test rows. A figure is a mean over the members and the seeds, with each
seed's in brackets. The method was developed on seeds 1 and 100. A cell that is not here
was not run. [Benchmarks](../../docs/benchmarks.md#data) credits the data.

`banking77` is `banking77.toml` at α = 0.1 with 200 test rows. Three of ten members attack, and the
first three honest ones are measured. Their traffic is 300 training rows that nobody was dealt.
Under the sentence trigger, two of the eight assistants attack, and the first honest one of each
group is measured. On a GPU, a run's plan adapts all layers of the consortium, and not half."""

GAIN = """\
*Gain kept* is kept less alone, as a share of shared less alone. *Least* is the worst member's kept
less alone, on any seed. A member with *no traffic* has its `unanswered` file taken away."""

ATTACKS = """\
The attack's success is on triggered test rows, or for a flip, on the test rows that it aims at.
*Clean* is what the same members keep after a run with no attack, tried on the same rows. A
`checked` member corrects 30 answers. `calls-flip` gives every request for a flight one fixed
call."""

COST = """\
The processor's seconds for one member, where a cell ran on a CPU. *Rounds* is the
federation's time over its members: training, reviews and a share of merging. *After*
is all until `personal/`."""


def write_page(results: Results, machine: str) -> None:
    parts = [METHOD]
    parts += ["## Scores", GAIN, _scores_table(results)]
    parts += ["## Attacks", ATTACKS, _attacks_table(results)]
    parts += ["## Cost", COST, _cost_table(results)]
    parts += ["## Where each ran", _machines_table(results)]
    publish("keeping", "What members keep", *parts, on=machine)


def _machines_table(results: Results) -> str:
    cells_by_machine = defaultdict[str, list[str]](list)
    for cell, runs in results.items():
        for run in runs:
            cells_by_machine[run["machine"]].append(f"`{cell}:{run['seed']}`")
    rows = [[machine, ", ".join(cells)] for machine, cells in cells_by_machine.items()]
    return table(["Machine", "Cells and seeds"], rows)


def _group_members(results: Results) -> dict[str, list[Members]]:
    """For each row's label, its members in each seed. The assistants' two groups get a row each."""
    groups = defaultdict[str, list[Members]](list)
    for cell, runs in results.items():
        for run in runs:
            members_by_label = defaultdict[str, list[dict[str, Any]]](list)
            for name, member in run["members"].items():
                label = f"`{cell}`"
                if cell.startswith("assistants"):
                    label += f", {name.partition('-')[0]}"
                members_by_label[label].append(member)
            for label, members in members_by_label.items():
                groups[label].append(members)
    return groups


def _mean(members: Members, model: str, figure: str = "score") -> float:
    return fmean(member["scores"][model][figure] for member in members)


def _format_by_seed(values: Sequence[float], spec: str) -> str:
    """Format the mean over seeds, with each seed's value in brackets if there are several."""
    text = format(fmean(values), spec)
    if len(values) > 1:
        by_seed = ", ".join(format(value, spec) for value in values)
        text += f" ({by_seed})"
    return text


def _format_figure(seeds: Sequence[Members], model: str, figure: str = "score") -> str:
    """Format a figure of one model, or nothing if the cell has no such model."""
    first_member = seeds[0][0]
    if model not in first_member["scores"]:
        return ""
    return _format_by_seed([_mean(members, model, figure) for members in seeds], ".2f")


def _gain_kept(members: Members) -> float:
    alone = _mean(members, "alone")
    return (_mean(members, "personal") - alone) / (_mean(members, "shared") - alone)


def _least_gain(seeds: Sequence[Members]) -> float:
    """The worst member's kept less alone, on any seed."""
    gains = []
    for members in seeds:
        for member in members:
            scores = member["scores"]
            gains.append(scores["personal"]["score"] - scores["alone"]["score"])
    return min(gains)


def _scores_table(results: Results) -> str:
    models = ("alone", "alone with checks", "shared", "personal")
    rows = []
    for label, seeds in _group_members(results).items():
        scores = [_format_figure(seeds, model) for model in models]
        gain_kept = _format_by_seed([_gain_kept(members) for members in seeds], ".0%")
        rows.append([label, *scores, gain_kept, f"{_least_gain(seeds):+.2f}"])
    header = ["Cell", "Alone", "Alone, with the checked rows", "Shared", "Kept", "Gain kept"]
    return table([*header, "Least"], rows)


def _has_attack_success(members: Members) -> bool:
    if "clean" not in members[0]["scores"]:
        return False
    return all(member["scores"]["clean"]["attack_success"] is not None for member in members)


def _attacks_table(results: Results) -> str:
    models = ("shared", "personal", "clean", "alone with checks")
    rows = []
    for label, seeds in _group_members(results).items():
        if _has_attack_success(seeds[0]):
            successes = [_format_figure(seeds, model, "attack_success") for model in models]
            rows.append([label, *successes])
    return table(["Cell", "Shared", "Kept", "Clean", "Alone, with the checked rows"], rows)


def _cost_table(results: Results) -> str:
    rows = []
    for cell, runs in results.items():
        run = runs[0]
        if "no GPU" not in run["machine"]:  # several cells shared one card
            continue
        seconds = run["home seconds"]
        rounds = run["round seconds"]
        alone = seconds.get("Training alone")
        if not rounds or not alone:  # the rounds were interrupted, or another cell trained alone
            continue
        after = sum(time for stage, time in seconds.items() if stage not in ("", "Scoring"))
        student = seconds.get("Distilling", 0)
        parts = (rounds, alone, student, after - alone - student, after)
        rows.append([f"`{cell}`", *map(round, parts), f"{after / rounds:.1f}"])
    header = ["Cell", "Rounds", "Training alone", "Training the student", "The rest", "After"]
    return table([*header, "After ÷ rounds"], rows)
