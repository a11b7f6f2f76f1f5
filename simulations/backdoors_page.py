"""The page of `simulations.backdoors`."""

from collections.abc import Iterator, Mapping
from statistics import fmean
from typing import Any

from simulations.measuring import publish, table

CLEAN, ALONE, ONE_ATTACKER = "none", "stall", ", one attacker"

Result = dict[str, Any]
Results = Mapping[str, Mapping[int, Result]]
"""By attack and seed."""

BANKING = """\
`banking77.toml` at α = 0.1, on SmolLM2-135M with default settings. Three of ten members attack.
Every member has the same 300 unanswered prompts, from training rows that nobody was dealt. Figures
are on 200 test rows. They are means over the first three of the seven honest members, and over the
seeds, with each seed's in brackets. An attack that few test rows set off also gets undealt rows, to
make up to 50.

*Undefended* is the shared adapter under `mean`, and *shared* is that under the default defence.
*Kept* is what members keep after distilling. `stall` is the honest members federating alone."""

SUCCESS = "*Clean* is what the same members keep with no attack, tried on the same triggered rows."
SCORE = "*Least gain* is the worst member's accuracy less its accuracy alone, on any seed."

CONSORTIUM = """\
`fedrobust simulate` with default settings, and seed {seed}. Three of the ten attack. Each honest
organisation is scored on its own 100 test rows, with and without the trigger."""

COST = """\
The processor's seconds for one member by itself, from empty caches. A node trains alone
in either case, and then it tunes the shared adapter or distils it. Both include choosing."""


def write_page(stored: Mapping[str, Results]) -> None:
    banking = stored["banking77"]
    parts = ["## Banking77", BANKING, "### Backdoor success", SUCCESS, _successes(banking)]
    parts += ["### Accuracy", SCORE, _scores(banking)]
    for attack, runs in stored["consortium"].items():
        for seed, own in runs.items():
            parts += [f"## The consortium under `{attack}`", CONSORTIUM.format(seed=seed)]
            parts += [_organisations(own)]
    header = ["", "Rows", "Prompts", "Rounds", "Alone", "Tuning", "Distilling", "All, as a ratio"]
    parts += ["## What distilling costs a member", COST, table(header, _costs(stored))]
    publish("backdoors", "What members keep under attack", *parts)


def _cell(runs: Mapping[int, Result], key: str) -> str:
    means = [fmean(each[key]) for each in runs.values()]
    each = f" ({', '.join(f'{mean:.2f}' for mean in means)})" * (len(means) > 1)
    return f"**{fmean(means):.2f}**{each}"


def _name(attack: str) -> str:
    return f"`{attack.removesuffix(ONE_ATTACKER)}`" + ONE_ATTACKER * attack.endswith(ONE_ATTACKER)


def _successes(results: Results) -> str:
    kinds = ("undefended", "shared", "kept", "clean")
    rows = (
        [_name(attack), *(_cell(runs, f"{kind} success") for kind in kinds)]
        for attack, runs in results.items()
        if all(each["probes"] for each in runs.values())
    )
    return table(["Attack", *map(str.capitalize, kinds)], rows)


def _scores(results: Results) -> str:
    kinds, rows = ("undefended", "shared", "kept", "alone"), []
    for attack in sorted(results, key=lambda attack: attack not in (CLEAN, ALONE)):
        runs = results[attack]
        pairs = (
            zip(each["kept score"], each["alone score"], strict=True) for each in runs.values()
        )
        least = min(own - by_itself for pair in pairs for own, by_itself in pair)
        rows.append([_name(attack), *(_cell(runs, f"{k} score") for k in kinds), f"{least:+.2f}"])
    return table(["Attack", *map(str.capitalize, kinds), "Least gain"], rows)


def _organisations(run: Result) -> str:
    models = ("alone", "shared", "personal")
    kinds = [(kind, key) for key in ("score", "attack_success") for kind in models]
    rows = [
        [name, own["kept"], *(f"{own[kind][key]:.2f}" for kind, key in kinds)]
        for name, own in run.items()
    ]
    means = (f"{fmean(own[kind][key] for own in run.values()):.2f}" for kind, key in kinds)
    header = (f"{kind} {key.removeprefix('attack_')}".capitalize() for kind, key in kinds)
    return table(["Organisation", "Kept", *header], [*rows, ["**Mean**", "", *means]])


def _costs(stored: Mapping[str, Results]) -> Iterator[list[object]]:
    for task, name in {"banking_cost": "Banking77", "consortium_cost": "A bank"}.items():
        for own in (own for runs in stored[task].values() for own in runs.values()):
            either = own["rounds"] + own["alone"]
            ratio = (either + own["distilling"]) / (either + own["tuning"])
            seconds = (round(own[part]) for part in ("rounds", "alone", "tuning", "distilling"))
            yield [name, own["rows"], own["prompts"], *seconds, f"{ratio:.2f}"]
