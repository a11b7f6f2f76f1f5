"""``RobustStrategy`` where Flower asks 2 nodes of 20 in a round, and 4 of the 20 attack."""

import logging
import random
from statistics import fmean

import numpy as np
from flwr.app import Array, ArrayRecord, Message, MetricRecord, RecordDict
from flwr.serverapp.strategy import FedAvg
from sklearn.datasets import load_digits

from benchmarks.common.measuring import publish, table
from fedrobust.flower import RobustStrategy
from fedrobust.flower.internals import outside_runtime
from fedrobust.simulation.network.grid import Node, VirtualGrid

NODES, ATTACKERS, ROUNDS, SEEDS = 20, 4, 100, range(10, 30)
METHOD = f"""\
Softmax regression on scikit-learn's digits (Alpaydin and Kaynak, 1998), split at random among
{NODES} nodes, for {ROUNDS} rounds with `fraction_train = 0.1`. A node takes five gradient steps. An
attacker sends its step times a boost. Figures are the final loss on 297 held-out rows, as a mean
over {len(SEEDS)} seeds, with the worst seed's ratio to FedAvg with no attacker."""


def _chances(weights: np.ndarray, rows: np.ndarray) -> np.ndarray:
    scores = rows @ weights
    powers = np.exp(scores - scores.max(axis=1, keepdims=True))
    return powers / powers.sum(axis=1, keepdims=True)


def _node(rows: np.ndarray, labels: np.ndarray, boost: float) -> Node:
    def train(message: Message) -> Message:
        start = message.content["arrays"]["w"].numpy()
        weights = start.copy()
        for _ in range(5):
            weights -= rows.T @ (_chances(weights, rows) - np.eye(10)[labels]) / len(rows)
        sent = ArrayRecord({"w": Array(start + boost * (weights - start))})
        metrics = MetricRecord({"num-examples": len(rows)})
        return Message(RecordDict({"arrays": sent, "metrics": metrics}), reply_to=message)

    return Node(train)


def final_loss(strategy: FedAvg, attackers: int, boost: float, seed: int) -> float:
    rows, labels = load_digits(return_X_y=True)
    rows, order = rows / 16, np.random.default_rng(seed).permutation(len(rows))
    nodes = {
        number + 2: _node(rows[part], labels[part], boost if number < attackers else 1)
        for number, part in enumerate(np.split(order[:1500], NODES))
    }
    first = ArrayRecord({"w": Array(np.zeros((64, 10)))})
    with outside_runtime():
        weights = strategy.start(VirtualGrid(nodes), first, ROUNDS).arrays["w"].numpy()
    test = order[1500:]
    right = _chances(weights, rows[test])[np.arange(len(test)), labels[test]]
    return float(-np.log(right.clip(1e-30)).mean())


def _losses(kind: type[FedAvg], attackers: int, boost: float) -> list[float]:
    losses = []
    for seed in SEEDS:
        random.seed(seed)  # Flower samples with it
        strategy = kind(fraction_train=0.1, fraction_evaluate=0)
        losses.append(final_loss(strategy, attackers, boost, seed))
    return losses


def main() -> None:
    logging.getLogger("flwr").setLevel(logging.ERROR)
    clean, rows = _losses(FedAvg, 0, 1), []
    for boost in (None, -200, -5, -1):
        row = ["none" if boost is None else f"{boost} times its step"]
        for kind in (FedAvg, RobustStrategy):
            losses = _losses(kind, ATTACKERS if boost else 0, boost or 1)
            worst = max(loss / usual for loss, usual in zip(losses, clean, strict=True))
            row += [f"{fmean(losses):.3f}", f"{worst:.2f}"]
        rows.append(row)
    header = ["Attack", "FedAvg", "Worst ratio", "`RobustStrategy()`", "Worst ratio"]
    publish("sampled-nodes", "Two nodes of twenty in each round", METHOD, table(header, rows))


if __name__ == "__main__":
    main()
