"""Members with 200, 2,000 and 20,000 rows, as real processes with default settings."""

from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any
from unittest.mock import patch

from benchmarks.common.measuring import RUNS, publish, table
from benchmarks.deployment.parties import HOST, Parties
from fedrobust import cli, seeds
from fedrobust.data.samples import Sample
from fedrobust.flower.superlink import free_port
from fedrobust.ledger.history import History
from fedrobust.member.session import MemberSession
from fedrobust.simulation.scenario.demo_task import demo_task
from fedrobust.testing import tiny_model
from fedrobust.training.learner import Learner

ROWS = {"small": 200, "middle-1": 2000, "middle-2": 2000, "large": 20_000}
SETUPS = {
    "Defaults, with a coordinator": [],
    "Defaults, by gossip": ["--gossip"],
    "Baseline: 16 rounds of 8 steps for all": ["--set=rounds=16", "--set=train.steps=8"],
}

METHOD = """\
Four organisations run `init`, `invite`, `serve` and `join` over TLS on loopback, with the tiny test
model. They share the built-in task, with a ticket number that makes each row distinct. With four
members `f` is 1, and nobody attacks. Each member holds out some rows for testing and validation,
and the rest are its training rows. Each process counts the distinct rows that reach its optimiser
in the rounds. An even share of the weight is 0.25, and the target is half of that. In gossip, the
weights are those of the small member's merges."""


def make_rows(name: str, count: int) -> list[Sample]:
    rows, _ = demo_task()
    drawn = seeds.generator("uneven rows", name).integers(len(rows), size=count)
    return [
        rows[index].rewritten(prompt=f"{ticket} {rows[index].prompt}")
        for ticket, index in enumerate(drawn)
    ]


def counting_member(name: str, arguments: list[str]) -> None:
    """Run a member's command, and keep the number of distinct rows that its updates train on."""
    seen = set()
    train_update, train_batches = MemberSession.train, Learner.train

    def counting(learner: Learner, adapter: Any, batches: Any, *others: Any) -> Any:
        seen.update(tuple(row.ids) for batch in batches for row in batch)
        Path(f"{name}.count").write_text(str(len(seen)))
        return train_batches(learner, adapter, batches, *others)

    def train(session: MemberSession, task: Any) -> Any:
        with patch.object(Learner, "train", counting):
            return train_update(session, task)

    with patch.object(MemberSession, "train", train):
        cli.main(arguments)


def measure(model: str, options: list[str]) -> str:
    """Run one federation, and return its table."""
    is_gossip = "--gossip" in options
    with Parties(RUNS / "uneven-rows" / "parties", model) as parties:
        parties.found(*options)
        invitations = parties.invite(*ROWS)
        host = parties.serve()
        members = []
        for name, count in ROWS.items():
            rows = parties.write_rows(name, make_rows(name, count))
            command = ["join", invitations[name], "--data", rows, "--model", model, "--yes"]
            if is_gossip:
                command += ["--address", f"127.0.0.1:{free_port()}"]
            program = partial(counting_member, name)
            members.append(parties.start(name, *command, "--json-log", program=program))
        parties.wait(members if is_gossip else [host, *members])

    history = History.read(parties.folder / ("small" if is_gossip else HOST) / "run")
    lines = []
    for name, count in ROWS.items():
        (plan,) = parties.events(name, "workload")
        trained = int((parties.folder / f"{name}.count").read_text())
        merges = sum(name in record.updates for record in history.rounds)
        weight = fmean(record.weights.get(name, 0) for record in history.rounds)
        lines.append(
            [
                f"{count:,}",
                f"{plan['rows']:,}",
                f"{trained:,} ({trained / plan['rows']:.0%})",
                plan["steps"],
                f"{merges} of {len(history.rounds)}",
                weight,
            ]
        )
    header = ["Rows", "Training rows", "Trained on", "Steps a round", "Merges", "Mean weight"]
    return table(header, lines)


def main() -> None:
    model = tiny_model(RUNS / "uneven-rows" / "model")
    parts = [f"## {title}\n\n{measure(model, options)}" for title, options in SETUPS.items()]
    publish("uneven-rows", "Members with very different numbers of rows", METHOD, *parts)


if __name__ == "__main__":
    main()
