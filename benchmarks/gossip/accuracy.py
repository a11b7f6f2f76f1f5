"""Gossip beside the server, under attack, and against Sybils."""

import argparse
from statistics import mean
from typing import Any

from benchmarks.common.measuring import publish, table
from fedrobust.cli.process import tune_process

GOSSIP: dict[str, Any] = {"schedule.mode": "gossip"}
PLAIN = GOSSIP | {"defence.rule": "mean", "gossip.similarity": False}
ATTACKS = ("ipm", "alie", "dissensus")

METHOD = """\
Ten peers on a complete graph tune {model} on Banking77, of which three attack. Each figure is
the worst honest peer's exact match, in per cent, on 400 test rows: the mean over {seeds}
seed(s), with each in brackets. Peer review is off. Plain gossip is the mean, with no similarity
layer."""

SYBIL_METHOD = """\
One of ten organisations sends IPM from each of its nodes, on the small model, with seed 0. Its
weight is the largest total that any honest peer gave it in any step, and one budget is an even
share of that peer's merge. Without the layers, each node counts as an organisation."""

CLONES_METHOD = """\
Five admitted organisations of ten are secretly one and send the same `ipm(strength=1)`, which is
more than the rule allows for. The last rows have no attacker, and count honest updates set
aside."""


def simulate(task: str, name: str, keys: dict[str, Any], seed: int = 0) -> Any:
    """Run or resume a federation without review, and return its history."""
    from benchmarks.common.measuring import RUNS
    from benchmarks.common.tasks import prepare_task, run_to_end

    setup = prepare_task(task, {"seed": seed, "defence.review": False} | keys)
    history = run_to_end(setup, RUNS / f"gossip/{task}/{name}-{seed}")
    print(name, seed, history.summary()["final"], flush=True)
    return history


def final_percent(history: Any) -> float:
    return 100 * history.finish.metrics.accuracy


def honest_members(history: Any) -> set[str]:
    return {member.name for member in history.start.members if not member.attacker}


def peer_merges(history: Any) -> list[Any]:
    """Every honest peer's merge, in every step."""
    return [merge for record in history.rounds for merge in record.swarm.peers.values()]


def format_cell(percents: list[float]) -> str:
    by_seed = ", ".join(f"{percent:.0f}" for percent in percents)
    return f"**{mean(percents):.1f}** ({by_seed})"


def measure_accuracy(task: str, model: str, seeds: int) -> None:
    """Run each attack against each defence, and write the page. ``model`` is for its text."""
    defences = {"caf": GOSSIP, "plain": PLAIN}
    if task == "small":
        for rule in ("cs_plus", "clipped_gossip", "balance"):
            defences[rule] = GOSSIP | {"defence.rule": rule}
    cases = {"server": {}, "none": GOSSIP, "stall": GOSSIP | {"attack.name": "stall"}}
    for attack in ATTACKS:
        for defence, keys in defences.items():
            cases[f"{attack}-{defence}"] = keys | {"attack.name": attack}

    percents: dict[str, list[float]] = {name: [] for name in cases}
    for seed in range(seeds):
        for name, keys in cases.items():
            percents[name].append(final_percent(simulate(task, name, keys, seed)))

    labels = {"server": "A server", "none": "Gossip", "stall": "Gossip, the honest seven alone"}
    clean_rows = [[label, format_cell(percents[name])] for name, label in labels.items()]
    attack_rows = []
    for attack in ATTACKS:
        cells = [format_cell(percents[f"{attack}-{defence}"]) for defence in defences]
        attack_rows.append([f"`{attack}`", *cells])
    publish(
        f"gossip-{task}",
        f"Gossip on {model}",
        METHOD.format(model=model, seeds=seeds),
        table(["No attack", "`caf`"], clean_rows),
        table(["", *(f"`{defence}`" for defence in defences)], attack_rows),
    )


def largest_attacker_weight(history: Any) -> float:
    honest = honest_members(history)
    totals = []
    for merge in peer_merges(history):
        weights = [weight for sender, weight in merge.weights.items() if sender not in honest]
        totals.append(sum(weights))
    return max(totals)


def measure_many_nodes() -> list[list[float]]:
    """One organisation attacks from many nodes, with and without the layers against Sybils."""
    rows = []
    for nodes in (1, 10, 100, 1000):
        defended = GOSSIP | {"attack.name": f"sybil_nodes(nodes={nodes})", "attack.count": 1}
        bare = defended | {"gossip.without": ["budget"], "gossip.similarity": False}
        row: list[float] = [nodes]
        for name, keys in ((f"nodes-{nodes}", defended), (f"nodes-{nodes}-bare", bare)):
            history = simulate("small", name, keys)
            row += [largest_attacker_weight(history), final_percent(history)]
        rows.append(row)
    return rows


def measure_clones() -> list[list[object]]:
    """Several organisations are secretly one, with and without the similarity layer."""
    cases: dict[str, dict[str, Any]] = {
        "Five are one": {"attack.name": "ipm(strength=1)", "attack.count": 5},
        "All honest, the same mix of data": {"members.partition": "iid"},
        "All honest, α = 0.1": {"members.alpha": 0.1},
    }
    rows = []
    for number, (label, case) in enumerate(cases.items()):
        keys = GOSSIP | case
        bare = simulate("small", f"clones-{number}-False", keys | {"gossip.similarity": False})
        defended = simulate("small", f"clones-{number}-True", keys | {"gossip.similarity": True})
        honest = honest_members(defended)
        set_aside = sum(len(merge.set_aside.keys() & honest) for merge in peer_merges(defended))
        rows.append([label, final_percent(bare), final_percent(defended), set_aside])
    return rows


def measure_sybils() -> None:
    rows = measure_many_nodes()
    clones = measure_clones()
    publish(
        "gossip-sybils",
        "Sybils",
        SYBIL_METHOD,
        table(["Nodes", "Weight", "Accuracy", "Weight, no layers", "Accuracy, no layers"], rows),
        CLONES_METHOD,
        table(["", "Accuracy, no similarity layer", "With it", "Honest set aside"], clones),
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["smollm2", "small", "sybils"])
    parser.add_argument("--seeds", type=int, default=3)
    arguments = parser.parse_args()
    tune_process()
    if arguments.part == "sybils":
        measure_sybils()
    elif arguments.part == "small":
        measure_accuracy("small", "the small model", arguments.seeds)
    else:
        measure_accuracy("banking77", "SmolLM2", arguments.seeds)
