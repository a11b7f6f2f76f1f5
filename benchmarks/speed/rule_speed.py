"""Time each rule beside Flower's and ByzFL's, in one process with the same threads."""

import logging
import statistics
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

import fedrobust
from benchmarks.common.adapters import Adapter, federation
from benchmarks.common.measuring import publish, seconds, table
from benchmarks.common.peers import byzfl, flower_replies
from fedrobust.cli.process import tune_process

# isort: split
from flwr.app import ArrayRecord
from flwr.serverapp import strategy as flower

MEMBERS, F = 32, 7
SUBSET_MEMBERS, SUBSET_F = 10, 3

METHOD = f"""\
{MEMBERS} members with f = {F} ({SUBSET_MEMBERS} and {SUBSET_F} for `mda` and `smea`), rank 8,
16 modules of 4096 × 4096, float32. Times are medians, in milliseconds; a call over 1.5 s is
timed once.

fedrobust is timed from state dicts to a state dict, admission included. Flower's
`aggregate_train` is timed from messages that are already built. ByzFL takes one matrix, so its
time is that of flattening the state dicts plus the faster of its torch and NumPy paths. The
last column leaves the flattening out. A mixer is followed by the mean."""


def flower_rules(base: Adapter) -> dict[str, Any]:
    strategies = {
        "mean": flower.FedAvg(),
        "median": flower.FedMedian(),
        "trimmed_mean": flower.FedTrimmedAvg(beta=F / MEMBERS),
        "krum": flower.Krum(num_malicious_nodes=F),
        "multikrum": flower.MultiKrum(num_malicious_nodes=F, num_nodes_to_select=MEMBERS - F),
        "bulyan": flower.Bulyan(num_malicious_nodes=F),
        "server_momentum": flower.FedAvgM(server_momentum=0.5),
        "fedadam": flower.FedAdam(),
    }
    strategies["server_momentum"].current_arrays = ArrayRecord(base)
    strategies["fedadam"].current_arrays = {key: t.numpy() for key, t in base.items()}
    return strategies


def byzfl_rules() -> dict[str, list[Any]]:
    peer = byzfl()
    return {
        "mean": [peer.Average()],
        "median": [peer.Median()],
        "trimmed_mean": [peer.TrMean(F)],
        "krum": [peer.Krum(F)],
        "multikrum": [peer.MultiKrum(F)],
        "geomedian": [peer.GeometricMedian()],
        "centred_clipping": [peer.CenteredClipping()],
        "meamed": [peer.Meamed(F)],
        "caf": [peer.CAF(F)],
        "mda": [peer.MDA(SUBSET_F)],
        "smea": [peer.SMEA(SUBSET_F)],
        "nnm": [peer.NNM(F), peer.Average()],
        "arc": [peer.ARC(F), peer.Average()],
        "bucketing": [peer.Bucketing(2), peer.Average()],
        "norm_clipping": [peer.Clipping(1.0), peer.Average()],
    }


def flattened(models: list[Adapter]) -> torch.Tensor:
    return torch.cat([t.flatten() for model in models for t in model.values()]).view(
        len(models), -1
    )


def byzfl_seconds(steps: list[Any], matrix: torch.Tensor) -> list[float]:
    """On a torch tensor, and on a NumPy array."""

    def run(vectors: Any) -> None:
        for step in steps:
            if hasattr(step, "m"):
                step.m = None  # centred clipping remembers the type of its last input
            vectors = step(vectors)

    return [seconds(partial(run, each)) for each in (matrix.clone(), matrix.numpy().copy())]


def flower_seconds(strategy: Any, models: list[Adapter]) -> float:
    """Each call gets new messages, since some strategies empty the ones that they are given."""
    fresh = (flower_replies(models) for _ in range(3))
    return min(seconds(partial(strategy.aggregate_train, 1, each), budget=0) for each in fresh)


def ours(rule: str, f: int, base: Adapter, models: list[Adapter]) -> Callable[[], object]:
    return partial(fedrobust.aggregate, models, fedrobust.rule(rule, f=f), base=base)


def flat_space(base: Adapter, everyone: list[Adapter]) -> str:
    flowers, byzfls, rows = flower_rules(base), byzfl_rules(), []
    for name in {**byzfls, **flowers}:
        n, f = (SUBSET_MEMBERS, SUBSET_F) if name in ("mda", "smea") else (MEMBERS, F)
        models = everyone[:n]
        own = seconds(ours(f"flat:{name}", f, base, models))
        flower_time = flower_seconds(flowers[name], models) if name in flowers else None
        bare = min(byzfl_seconds(byzfls[name], flattened(models))) if name in byzfls else None
        whole = bare and bare + seconds(partial(flattened, models))
        times = [each and 1000 * each for each in (own, flower_time, whole)]
        gains = [min(filter(None, (flower_time, each))) / own for each in (whole, bare)]
        rows.append([f"`{name}`", *times, *gains])
        print(rows[-1], flush=True)
    means = [statistics.geometric_mean(row[column] for row in rows) for column in (4, 5)]
    header = ["Rule", "fedrobust", "Flower", "ByzFL", "× the faster peer", "× without flattening"]
    return table(header, [*rows, ["Geometric mean", None, None, None, *means]])


def dense_gram(models: list[Adapter]) -> torch.Tensor:
    """Multiply each module out, 512 rows at a time."""
    gram = torch.zeros(len(models), len(models))
    for key in (key for key in models[0] if "lora_A" in key):
        a = torch.stack([model[key] for model in models])
        b = torch.stack([model[key.replace("lora_A", "lora_B")] for model in models])
        for rows in b.split(512, dim=1):
            block = torch.bmm(rows, a).flatten(1)
            gram += block @ block.T
    return gram


def product_space(base: Adapter, models: list[Adapter]) -> str:
    peer = byzfl()
    own = seconds(ours("nnm+geomedian", F, base, models), budget=3)
    on_torch, on_numpy = byzfl_seconds([peer.NNM(F), peer.GeometricMedian()], flattened(models))
    times = {
        "fedrobust `nnm+geomedian`, with admission and truncation": own,
        "ByzFL's NNM + GM on the flattened factors, as a torch tensor": on_torch,
        "The same, as a NumPy array": on_numpy,
        "The Gram matrix of the dense products, 512 rows at a time": seconds(
            partial(dense_gram, models)
        ),
    }
    return table(["", "ms", "× fedrobust"], ([k, 1000 * t, t / own] for k, t in times.items()))


def main() -> None:
    tune_process()
    logging.getLogger("flwr").setLevel(logging.ERROR)
    base, models = federation(MEMBERS, [(4096, 4096)] * 16, rank=8)
    flat, product = flat_space(base, models), product_space(base, models)
    parts = [METHOD, "## Flat space", flat, "## Product space", product]
    publish("rule-speed", "The speed of the rules", *parts)


if __name__ == "__main__":
    main()
