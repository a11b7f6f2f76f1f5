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

NODES = 20
ATTACKERS = 4
ROUNDS = 100
SEEDS = range(10, 30)
TRAIN_ROWS = 1500
METHOD = f"""\
Softmax regression on scikit-learn's digits (Alpaydin and Kaynak, 1998), split at random among
{NODES} nodes, for {ROUNDS} rounds with `fraction_train = 0.1`. A node takes five gradient steps. An
attacker sends its step times a boost. Figures are the final loss on 297 held-out rows, as a mean
over {len(SEEDS)} seeds, with the worst seed's ratio to FedAvg with no attacker."""


def _predict(weights: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """Each row's probability of each class."""
    scores = rows @ weights
    powers = np.exp(scores - scores.max(axis=1, keepdims=True))
    return powers / powers.sum(axis=1, keepdims=True)


def _make_node(rows: np.ndarray, labels: np.ndarray, boost: float) -> Node:
    def train(message: Message) -> Message:
        start = message.content["arrays"]["w"].numpy()
        weights = start.copy()
        for _ in range(5):
            weights -= rows.T @ (_predict(weights, rows) - np.eye(10)[labels]) / len(rows)
        sent = ArrayRecord({"w": Array(start + boost * (weights - start))})
        metrics = MetricRecord({"num-examples": len(rows)})
        return Message(RecordDict({"arrays": sent, "metrics": metrics}), reply_to=message)

    return Node(train)


def final_loss(strategy: FedAvg, attackers: int, boost: float, seed: int) -> float:
    """Train under ``strategy``, and return the loss on the held-out rows."""
    pixels, labels = load_digits(return_X_y=True)
    rows = pixels / 16
    order = np.random.default_rng(seed).permutation(len(rows))
    nodes = {}
    for number, part in enumerate(np.split(order[:TRAIN_ROWS], NODES)):
        node_boost = boost if number < attackers else 1
        nodes[number + 2] = _make_node(rows[part], labels[part], node_boost)

    start = ArrayRecord({"w": Array(np.zeros((64, 10)))})
    with outside_runtime():
        weights = strategy.start(VirtualGrid(nodes), start, ROUNDS).arrays["w"].numpy()

    test = order[TRAIN_ROWS:]
    label_probabilities = _predict(weights, rows[test])[np.arange(len(test)), labels[test]]
    return float(-np.log(label_probabilities.clip(1e-30)).mean())


def _losses_by_seed(kind: type[FedAvg], attackers: int, boost: float) -> list[float]:
    losses = []
    for seed in SEEDS:
        random.seed(seed)  # Flower samples with it
        strategy = kind(fraction_train=0.1, fraction_evaluate=0)
        losses.append(final_loss(strategy, attackers, boost, seed))
    return losses


def main() -> None:
    logging.getLogger("flwr").setLevel(logging.ERROR)
    clean_losses = _losses_by_seed(FedAvg, attackers=0, boost=1)
    cases = [("none", 0, 1)]
    cases += [(f"{boost} times its step", ATTACKERS, boost) for boost in (-200, -5, -1)]
    rows = []
    for label, attackers, boost in cases:
        row = [label]
        for kind in (FedAvg, RobustStrategy):
            losses = _losses_by_seed(kind, attackers, boost)
            worst = max(loss / clean for loss, clean in zip(losses, clean_losses, strict=True))
            row += [f"{fmean(losses):.3f}", f"{worst:.2f}"]
        rows.append(row)
    header = ["Attack", "FedAvg", "Worst ratio", "`RobustStrategy()`", "Worst ratio"]
    publish("sampled-nodes", "Two nodes of twenty in each round", METHOD, table(header, rows))


if __name__ == "__main__":
    main()
