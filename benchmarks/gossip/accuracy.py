"""Gossip beside the server, under attack, and against Sybils."""

import argparse
from statistics import mean
from typing import Any

from benchmarks.common.measuring import publish, table
from fedrobust.cli.process import tune_process

GOSSIP = {"schedule.mode": "gossip"}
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


def outcome(task: str, name: str, keys: dict[str, Any], seed: int = 0) -> Any:
    from benchmarks.common.measuring import RUNS
    from benchmarks.common.tasks import run, setup_of

    setup = setup_of(task, {"seed": seed, "defence.review": False} | keys)
    history = run(setup, RUNS / f"gossip/{task}/{name}-{seed}")
    print(name, seed, history.summary()["final"], flush=True)
    return history


def accuracy(task: str, model: str, seeds: int) -> None:
    cases = {"server": {}, "none": GOSSIP, "stall": GOSSIP | {"attack.name": "stall"}}
    defences = {"caf": GOSSIP, "plain": PLAIN}
    if task == "small":
        others = ("cs_plus", "clipped_gossip", "balance")
        defences |= {rule: GOSSIP | {"defence.rule": rule} for rule in others}
    for attack in ATTACKS:
        cases |= {f"{attack}-{d}": keys | {"attack.name": attack} for d, keys in defences.items()}
    scores: dict[str, list[float]] = {name: [] for name in cases}
    for seed in range(seeds):
        for name, keys in cases.items():
            scores[name].append(100 * outcome(task, name, keys, seed).finish.metrics.accuracy)

    def cell(name: str) -> str:
        return f"**{mean(scores[name]):.1f}** ({', '.join(f'{s:.0f}' for s in scores[name])})"

    labels = {"server": "A server", "none": "Gossip", "stall": "Gossip, the honest seven alone"}
    publish(
        f"gossip-{task}",
        f"Gossip on {model}",
        METHOD.format(model=model, seeds=seeds),
        table(["No attack", "`caf`"], ([label, cell(name)] for name, label in labels.items())),
        table(
            ["", *(f"`{d}`" for d in defences)],
            ([f"`{a}`", *(cell(f"{a}-{d}") for d in defences)] for a in ATTACKS),
        ),
    )


def sybils() -> None:
    rows = []
    for nodes in (1, 10, 100, 1000):
        keys = GOSSIP | {"attack.name": f"sybil_nodes(nodes={nodes})", "attack.count": 1}
        bare = keys | {"gossip.without": ["budget"], "gossip.similarity": False}
        rows.append([nodes])
        for name, each in ((f"nodes-{nodes}", keys), (f"nodes-{nodes}-bare", bare)):
            history = outcome("small", name, each)
            honest = {member.name for member in history.start.members if not member.attacker}
            weight = max(
                sum(weight for sender, weight in merge.weights.items() if sender not in honest)
                for record in history.rounds
                for merge in record.swarm.peers.values()
            )
            rows[-1] += [weight, 100 * history.finish.metrics.accuracy]
    clones = []
    cases = {
        "Five are one": {"attack.name": "ipm(strength=1)", "attack.count": 5},
        "All honest, the same mix of data": {"members.partition": "iid"},
        "All honest, α = 0.1": {"members.alpha": 0.1},
    }
    for number, (label, keys) in enumerate(cases.items()):
        off, on = (
            outcome("small", f"clones-{number}-{flag}", GOSSIP | keys | {"gossip.similarity": flag})
            for flag in (False, True)
        )
        honest = {member.name for member in on.start.members if not member.attacker}
        merges = [merge for record in on.rounds for merge in record.swarm.peers.values()]
        wronged = sum(len(merge.set_aside.keys() & honest) for merge in merges)
        clones.append([label, *(100 * h.finish.metrics.accuracy for h in (off, on)), wronged])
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
        sybils()
    elif arguments.part == "small":
        accuracy("small", "the small model", arguments.seeds)
    else:
        accuracy("banking77", "SmolLM2", arguments.seeds)
