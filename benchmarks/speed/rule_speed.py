"""Time each rule beside Flower's and ByzFL's, in one process with the same threads."""

import logging
import statistics
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

import fedrobust
from benchmarks.common.adapters import Adapter, make_adapters
from benchmarks.common.measuring import median_seconds, publish, table
from benchmarks.common.peers import byzfl, flower_replies
from fedrobust.cli.process import tune_process

# isort: split
from flwr.app import ArrayRecord
from flwr.serverapp import strategy as flower

MEMBERS = 32
F = 7
SUBSET_MEMBERS = 10
"""`mda` and `smea` try every subset, so they get fewer members."""
SUBSET_F = 3

METHOD = f"""\
{MEMBERS} members with f = {F} ({SUBSET_MEMBERS} and {SUBSET_F} for `mda` and `smea`), rank 8,
16 modules of 4096 × 4096, float32. Times are medians, in milliseconds; a call over 1.5 s is
timed once.

fedrobust is timed from state dicts to a state dict, admission included. Flower's
`aggregate_train` is timed from messages that are already built. ByzFL takes one matrix, so its
time is that of flattening the state dicts plus the faster of its torch and NumPy paths. The
last column leaves the flattening out. A mixer is followed by the mean."""


def flower_rules(base: Adapter) -> dict[str, Any]:
    strategies: dict[str, Any] = {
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
    strategies["fedadam"].current_arrays = {key: tensor.numpy() for key, tensor in base.items()}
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


def flatten(models: list[Adapter]) -> torch.Tensor:
    """Make one matrix with a row for each model, as ByzFL takes them."""
    pieces = []
    for model in models:
        pieces += [tensor.flatten() for tensor in model.values()]
    return torch.cat(pieces).view(len(models), -1)


def time_byzfl(steps: list[Any], matrix: torch.Tensor) -> list[float]:
    """Return the seconds on a torch tensor, and on a NumPy array."""

    def run(vectors: Any) -> None:
        for step in steps:
            if hasattr(step, "m"):
                step.m = None  # centred clipping remembers the type of its last input
            vectors = step(vectors)

    copies = (matrix.clone(), matrix.numpy().copy())
    return [median_seconds(partial(run, copy)) for copy in copies]


def time_flower(strategy: Any, models: list[Adapter]) -> float:
    """Return the fastest of three calls. Each gets new messages, as some strategies empty them."""
    times = []
    for _ in range(3):
        replies = flower_replies(models)
        times.append(median_seconds(partial(strategy.aggregate_train, 1, replies), budget=0))
    return min(times)


def prepare_merge(rule: str, f: int, base: Adapter, models: list[Adapter]) -> Callable[[], object]:
    """Return a call of fedrobust that is ready to be timed."""
    return partial(fedrobust.aggregate, models, fedrobust.rule(rule, f=f), base=base)


def _milliseconds(seconds: float | None) -> float | None:
    return None if seconds is None else 1000 * seconds


def _fastest(*times: float | None) -> float:
    return min(seconds for seconds in times if seconds is not None)


def flat_space_table(base: Adapter, all_models: list[Adapter]) -> str:
    flower_strategies = flower_rules(base)
    byzfl_steps = byzfl_rules()
    rows: list[list[Any]] = []
    for name in byzfl_steps | flower_strategies:
        n, f = (SUBSET_MEMBERS, SUBSET_F) if name in ("mda", "smea") else (MEMBERS, F)
        models = all_models[:n]
        our_time = median_seconds(prepare_merge(f"flat:{name}", f, base, models))
        flower_time = byzfl_time = byzfl_rule_time = None
        if name in flower_strategies:
            flower_time = time_flower(flower_strategies[name], models)
        if name in byzfl_steps:
            byzfl_rule_time = min(time_byzfl(byzfl_steps[name], flatten(models)))
            byzfl_time = byzfl_rule_time + median_seconds(partial(flatten, models))

        times = [_milliseconds(seconds) for seconds in (our_time, flower_time, byzfl_time)]
        gain = _fastest(flower_time, byzfl_time) / our_time
        gain_without_flattening = _fastest(flower_time, byzfl_rule_time) / our_time
        rows.append([f"`{name}`", *times, gain, gain_without_flattening])
        print(rows[-1], flush=True)

    *_, gains, gains_without_flattening = zip(*rows, strict=True)
    means = [statistics.geometric_mean(gains), statistics.geometric_mean(gains_without_flattening)]
    header = ["Rule", "fedrobust", "Flower", "ByzFL", "× the faster peer", "× without flattening"]
    return table(header, [*rows, ["Geometric mean", None, None, None, *means]])


def dense_gram(models: list[Adapter]) -> torch.Tensor:
    """Multiply each module out, 512 rows at a time."""
    gram = torch.zeros(len(models), len(models))
    a_keys = [key for key in models[0] if "lora_A" in key]
    for key in a_keys:
        a = torch.stack([model[key] for model in models])
        b = torch.stack([model[key.replace("lora_A", "lora_B")] for model in models])
        for rows in b.split(512, dim=1):
            block = torch.bmm(rows, a).flatten(1)
            gram += block @ block.T
    return gram


def product_space_table(base: Adapter, models: list[Adapter]) -> str:
    peer = byzfl()
    our_time = median_seconds(prepare_merge("nnm+geomedian", F, base, models), budget=3)
    on_torch, on_numpy = time_byzfl([peer.NNM(F), peer.GeometricMedian()], flatten(models))
    gram_time = median_seconds(partial(dense_gram, models))
    times = {
        "fedrobust `nnm+geomedian`, with admission and truncation": our_time,
        "ByzFL's NNM + GM on the flattened factors, as a torch tensor": on_torch,
        "The same, as a NumPy array": on_numpy,
        "The Gram matrix of the dense products, 512 rows at a time": gram_time,
    }
    rows = [[label, 1000 * seconds, seconds / our_time] for label, seconds in times.items()]
    return table(["", "ms", "× fedrobust"], rows)


def main() -> None:
    tune_process()
    logging.getLogger("flwr").setLevel(logging.ERROR)
    base, models = make_adapters(MEMBERS, [(4096, 4096)] * 16, rank=8)
    flat = flat_space_table(base, models)
    product = product_space_table(base, models)
    parts = [METHOD, "## Flat space", flat, "## Product space", product]
    publish("rule-speed", "The speed of the rules", *parts)


if __name__ == "__main__":
    main()
