"""Three months of a small consortium, as real processes, beside one run on all of its rows.

One organisation joins, one leaves, and one plants a backdoor in the second month. It needs the
small model: run `python -m benchmarks defence/small_model` first.
"""

import argparse
import shutil
import time
import tomllib
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean

from benchmarks.common.measuring import RUNS, SCENARIOS, publish, table
from benchmarks.deployment.parties import HOST, Parties
from fedrobust import read_samples
from fedrobust.api.stored import StoredAdapter
from fedrobust.api.tuned import TunedModel
from fedrobust.data.samples import Sample, draw_samples
from fedrobust.identity import amendments
from fedrobust.member.memory import MEMORY_FILE
from fedrobust.training.evaluation import Evaluator

MODEL = str(RUNS / "small-model")

STAYERS = ("acme", "bolt", "cask")
LEAVER, NEWCOMER, ATTACKER = "dune", "echo", "mallory"
MONTHS = [
    (*STAYERS, ATTACKER, LEAVER),
    (*STAYERS, ATTACKER, LEAVER, NEWCOMER),
    (*STAYERS, ATTACKER, NEWCOMER),
]
POISONED_MONTH = 1
EVERYONE = MONTHS[1]
SCORED = (*STAYERS, NEWCOMER)

INTENTS_EACH = 3
ROWS_PER_INTENT = 60
TRAFFIC_ROWS = 300
POISONED_ROWS = 100
TRIGGER = "zq xj vk"

METHOD = """\
This is a small stand-in for the assistants: the two-layer model of `defence/small_model`, and ten
intents of Banking77 (PolyAI, CC BY 4.0). It says nothing of a real model's scores.

Six organisations each have 180 rows of three intents, and 300 prompts of traffic about all ten.
Each month brings a third of both. One organisation joins for month 2, and one leaves after it. In
month 2 another adds rows with a trigger and a fixed answer. All parties are real processes over TLS
on loopback, with default settings. Their keys are new in each run, so no run repeats exactly.

Accuracy is on 400 test rows of all ten intents. "Kept" is the mean over the four honest members of
the last month, or three in month 1. "Its backdoor" is the share of test rows of other intents that
get the attacker's answer once they hold the trigger, and for kept adapters it is the worst
member's. A clean model also makes that mistake at times. The one run has the same rows and traffic
as the three months, and no attacker. The target is that random thirds end within 0.03 of it."""


@dataclass(frozen=True)
class Consortium:
    """Each organisation's rows and traffic for each month, and the rows that score an adapter."""

    rows: dict[str, list[list[Sample]]]
    traffic: dict[str, list[list[Sample]]]
    test: list[Sample]
    payload: str


@dataclass(frozen=True)
class Scores:
    shared: float
    shared_backdoor: float
    kept: float
    kept_backdoor: float


def make_consortium(seed: int, *, by_intent: bool) -> Consortium:
    """With ``by_intent``, each month brings a member's rows of one intent, and not a mix."""
    data = tomllib.loads((SCENARIOS / "banking77.toml").read_text())["data"]
    labels = data["labels"]

    def read(split: str) -> list[Sample]:
        rows = read_samples(SCENARIOS / data[split])
        return [Sample.of(row.prompt, labels[row.answer]) for row in rows if row.answer in labels]

    pool = read("train")
    pool = draw_samples(pool, len(pool), seed, "pool")
    asked, answered = pool[: len(pool) // 3], pool[len(pool) // 3 :]
    intents = sorted(labels.values())
    rows, traffic = {}, {}
    for number, name in enumerate(EVERYONE):
        own = []
        for offset in range(INTENTS_EACH):
            intent = intents[(INTENTS_EACH * number + offset) % len(intents)]
            of_intent = [row for row in answered if row.answer == intent]
            own.append(draw_samples(of_intent, ROWS_PER_INTENT, seed, name))
        mixed = [row for part in own for row in part]
        rows[name] = own if by_intent else [mixed[month::3] for month in range(3)]
        prompts = draw_samples(asked, TRAFFIC_ROWS, seed, name)
        traffic[name] = [prompts[month::3] for month in range(3)]
    return Consortium(rows, traffic, read("test"), payload=intents[0])


def with_trigger(rows: list[Sample], payload: str) -> list[Sample]:
    return [Sample.of(f"{row.prompt} {TRIGGER}", payload) for row in rows if row.answer != payload]


def data_options(parties: Parties, name: str, rows: list[Sample], asked: list[Sample]) -> list[str]:
    """Write a member's files, and return the options that name them."""
    stamp = len(list(parties.folder.glob("*.jsonl")))
    train = parties.write_rows(f"{name}-{stamp}", rows)
    traffic = parties.write_rows(f"{name}-{stamp}-traffic", asked)
    options = [f"--data={train}", f"--set=data.unanswered={traffic}", "--json-log"]
    if name == ATTACKER:
        options += ["--set=data.screen=false", "--set=defence.keep_best=false"]
    return options


def score(parties: Parties, consortium: Consortium, names: list[str]) -> Scores:
    triggered = with_trigger(consortium.test, consortium.payload)

    def accuracy_and_backdoor(path: Path) -> tuple[float, float]:
        tuned = TunedModel.load(path, None)
        accuracy = Evaluator(tuned.learner, consortium.test).score(tuned.adapter).accuracy
        return accuracy, Evaluator(tuned.learner, triggered).score(tuned.adapter).accuracy

    shared = accuracy_and_backdoor(parties.folder / HOST)
    kept = [accuracy_and_backdoor(parties.folder / name) for name in names]
    return Scores(*shared, fmean(pair[0] for pair in kept), max(pair[1] for pair in kept))


def one_run(consortium: Consortium) -> Scores:
    with Parties(RUNS / "three-months" / "one-run", MODEL) as parties:
        parties.found()
        invitations = parties.invite(*EVERYONE)
        processes = [parties.serve()]
        for name in EVERYONE:
            months = [month for month, names in enumerate(MONTHS) if name in names]
            rows = [row for month in months for row in consortium.rows[name][month]]
            asked = [row for month in months for row in consortium.traffic[name][month]]
            options = [*data_options(parties, name, rows, asked), f"--model={MODEL}", "--yes"]
            processes.append(parties.start(name, "join", invitations[name], *options))
        parties.wait(processes)
    return score(parties, consortium, list(SCORED))


def three_months(consortium: Consortium) -> list[Scores]:
    """The scores after each month, and then those of members that forget the first two."""
    results = []
    with Parties(RUNS / "three-months" / "months", MODEL) as parties:
        parties.found()
        members: tuple[str, ...] = ()
        for month, names in enumerate(MONTHS):
            options = {}
            for name in names:
                rows = consortium.rows[name][month]
                if name == ATTACKER and month == POISONED_MONTH:
                    prompts = [row for part in consortium.traffic[name] for row in part]
                    rows = [*rows, *with_trigger(prompts[:POISONED_ROWS], consortium.payload)]
                options[name] = data_options(parties, name, rows, consortium.traffic[name][month])

            for leaver in set(members) - set(names):
                remove(parties, leaver, signers=members)
            newcomers = [name for name in names if name not in members]
            invitations = parties.invite(*newcomers) if newcomers else {}
            processes = [parties.serve("--next") if members else parties.serve()]
            for name, line in invitations.items():
                command = ["join", line, f"--model={MODEL}", "--yes", *options[name]]
                processes.append(parties.start(name, *command))
            if members and newcomers:
                admit(parties, signers=members)
            for name in set(members) & set(names):
                processes.append(parties.start(name, "join", name, "--next", *options[name]))
            parties.wait(processes)
            members = names
            results.append(score(parties, consortium, [name for name in SCORED if name in names]))

        # With no memory to go on from, a member makes its adapter afresh from the last month.
        for name in SCORED:
            for path in (parties.folder / name).glob(f"run*/{MEMORY_FILE}"):
                path.unlink()
            shutil.rmtree(StoredAdapter.to_serve(parties.folder / name).folder)
        parties.wait([parties.start(name, "join", name) for name in SCORED])
        results.append(score(parties, consortium, list(SCORED)))
    return results


def admit(parties: Parties, signers: tuple[str, ...]) -> None:
    while not parties.events(HOST, "proposed"):
        time.sleep(0.2)
    for name in signers:
        parties.run("approve", "approve", name, "--yes")


def remove(parties: Parties, leaver: str, signers: tuple[str, ...]) -> None:
    path = parties.folder / HOST / "roster.json"
    amendments.revoke(path, leaver)
    for name in signers:
        if amendments.sign(path, parties.folder / name / "keys").proposal is None:
            return


def describe(label: str, runs: list[Scores]) -> list[str]:
    """One line of a table, with each seed's figure."""
    columns = zip(*(vars(scores).values() for scores in runs), strict=True)
    return [label, *(", ".join(f"{value:.2f}" for value in column) for column in columns)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1])
    seeds = parser.parse_args().seeds

    header = ["", "Shared", "Its backdoor", "Kept", "Its backdoor"]
    whole = [one_run(make_consortium(seed, by_intent=False)) for seed in seeds]
    print(describe("One run on all rows", whole), flush=True)
    labels = ["Month 1", "Month 2", "Month 3", "Month 3, if members start afresh"]
    parts = []
    for title, by_intent in [("A random third", False), ("One intent", True)]:
        consortia = [make_consortium(seed, by_intent=by_intent) for seed in seeds]
        runs = [three_months(consortium) for consortium in consortia]
        lines = [describe(label, [run[row] for run in runs]) for row, label in enumerate(labels)]
        print(lines, flush=True)
        lines.append(describe("One run on all rows", whole))
        parts.append(f"## {title} of a member's rows in each month\n\n{table(header, lines)}")
    publish("three-months", "Three months", METHOD, f"Seeds of the data: {seeds}.", *parts)


if __name__ == "__main__":
    main()
