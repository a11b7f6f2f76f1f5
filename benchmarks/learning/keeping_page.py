"""The page of `benchmarks.learning.keeping`."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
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
    parts = [METHOD, "## Scores", GAIN, _scores(results)]
    parts += ["## Attacks", ATTACKS, _attacks(results), "## Cost", COST, _cost(results)]
    parts += ["## Where each ran", _machines(results)]
    publish("keeping", "What members keep", *parts, on=machine)


def _machines(results: Results) -> str:
    cells = defaultdict[str, list[str]](list)
    for cell, runs in results.items():
        for run in runs:
            cells[run["machine"]].append(f"`{cell}:{run['seed']}`")
    return table(["Machine", "Cells and seeds"], ([on, ", ".join(cells[on])] for on in cells))


def _groups(results: Results) -> Iterator[tuple[str, list[Members]]]:
    """Each cell's members, by seed. The assistants' two groups are apart."""
    for cell, runs in results.items():
        groups = defaultdict[str, list[Members]](list)
        for run in runs:
            members = defaultdict[str, list[dict[str, Any]]](list)
            for name, result in run["members"].items():
                group = f", {name.partition('-')[0]}" if cell.startswith("assistants") else ""
                members[f"`{cell}`{group}"].append(result)
            for label, own in members.items():
                groups[label].append(own)
        yield from groups.items()


def _mean(members: Members, model: str, figure: str = "score") -> float:
    return fmean(each["scores"][model][figure] for each in members)


def _by_seed(seeds: Sequence[Members], figure: Callable[[Members], float], form: str) -> str:
    values = list(map(figure, seeds))
    each = f" ({', '.join(format(value, form) for value in values)})" if values[1:] else ""
    return f"{fmean(values):{form}}{each}"


def _column(seeds: Sequence[Members], model: str, figure: str = "score") -> str:
    if model not in seeds[0][0]["scores"]:
        return ""
    return _by_seed(seeds, lambda members: _mean(members, model, figure), ".2f")


def _gain_kept(members: Members) -> float:
    alone = _mean(members, "alone")
    return (_mean(members, "personal") - alone) / (_mean(members, "shared") - alone)


def _scores(results: Results) -> str:
    rows = []
    for label, seeds in _groups(results):
        everyone = [member for members in seeds for member in members]
        least = min(_mean([each], "personal") - _mean([each], "alone") for each in everyone)
        models = ("alone", "alone with checks", "shared", "personal")
        scores = [_column(seeds, model) for model in models]
        rows.append([label, *scores, _by_seed(seeds, _gain_kept, ".0%"), f"{least:+.2f}"])
    header = ["Cell", "Alone", "Alone, with the checked rows", "Shared", "Kept", "Gain kept"]
    return table([*header, "Least"], rows)


def _attacks(results: Results) -> str:
    models = ("shared", "personal", "clean", "alone with checks")
    rows = [
        [label, *(_column(seeds, model, "attack_success") for model in models)]
        for label, seeds in _groups(results)
        if "clean" in seeds[0][0]["scores"]
        and all(each["scores"]["clean"]["attack_success"] is not None for each in seeds[0])
    ]
    return table(["Cell", "Shared", "Kept", "Clean", "Alone, with the checked rows"], rows)


def _cost(results: Results) -> str:
    rows = []
    for cell, (run, *_) in results.items():
        seconds, rounds = run["home seconds"], run["round seconds"]
        if "no GPU" not in run["machine"]:  # several cells shared one card
            continue
        if rounds and (alone := seconds.get("Training alone")):  # or another cell had done that
            after = sum(time for stage, time in seconds.items() if stage not in ("", "Scoring"))
            student = seconds.get("Distilling", 0)
            parts = (rounds, alone, student, after - alone - student, after)
            rows.append([f"`{cell}`", *map(round, parts), f"{after / rounds:.1f}"])
    header = ["Cell", "Rounds", "Training alone", "Training the student", "The rest", "After"]
    return table([*header, "After ÷ rounds"], rows)
