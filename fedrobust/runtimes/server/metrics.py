"""The metrics that only a coordinator has for Prometheus, beside its run's figures."""

import time
from collections import Counter
from collections.abc import Iterator, Mapping

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from fedrobust.runtimes.server.dispatcher import TaskDispatcher


def coordinator_metrics(dispatcher: TaskDispatcher) -> Iterator[Metric]:
    with dispatcher.lock:
        state = dispatcher.snapshot(time.monotonic())
        rounds = list(dispatcher.run.history.rounds)

    yield GaugeMetricFamily("fedrobust_version", "Merges so far.", state["version"])
    yield GaugeMetricFamily("fedrobust_answers", "Answers in the buffer.", state["answers"])
    yield GaugeMetricFamily("fedrobust_needed", "Answers that a merge needs.", state["needed"])

    live_nodes: Counter[str] = Counter()
    staleness = {}
    for node in state["nodes"]:
        live_nodes[node["organisation"]] += 1 if node["live"] else 0
        if node["staleness"] is not None:
            staleness[node["organisation"]] = node["staleness"]
    last_weights = rounds[-1].weights if rounds else {}
    yield _gauge("fedrobust_live_nodes", "Nodes that are connected.", live_nodes)
    yield _gauge("fedrobust_staleness", "How many versions old the task in hand is.", staleness)
    yield _gauge("fedrobust_weight", "Weight in the last merge.", last_weights)

    updates = Counter(name for record in rounds for name in record.updates)
    refusals = Counter(refusal.member for record in rounds for refusal in record.refusals)
    yield _counter("fedrobust_updates", "Updates merged.", "organisation", updates)
    yield _counter("fedrobust_refusals", "Updates refused.", "organisation", refusals)
    yield _counter(
        "fedrobust_turned_away", "Requests refused at the port.", "cause", state["turned_away"]
    )


def _gauge(name: str, description: str, by_organisation: Mapping[str, float]) -> Metric:
    family = GaugeMetricFamily(name, description, labels=["organisation"])
    for organisation, value in by_organisation.items():
        family.add_metric([organisation], value)
    return family


def _counter(name: str, description: str, label: str, counts: Mapping[str, int]) -> Metric:
    family = CounterMetricFamily(name, description, labels=[label])
    for label_value, count in counts.items():
        family.add_metric([label_value], count)
    return family
