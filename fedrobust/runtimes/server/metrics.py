"""Serve the coordinator's state to Prometheus, at the address in ``server.metrics``."""

import time
from collections import Counter
from collections.abc import Iterator, Mapping

from prometheus_client import CollectorRegistry, start_http_server
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from fedrobust.runtimes import sockets
from fedrobust.runtimes.server.dispatcher import TaskDispatcher


class MetricsServer:
    """A Prometheus collector, with the HTTP server that exposes it."""

    def __init__(self, dispatcher: TaskDispatcher, address: str) -> None:
        self._dispatcher = dispatcher
        registry = CollectorRegistry()
        registry.register(self)
        sockets.listen(address, "server.metrics").close()  # a clear error, if the port is taken
        host, port = sockets.split_address(address)
        self._server, _ = start_http_server(port, host, registry)

    def close(self) -> None:
        self._server.shutdown()
        self._server.server_close()

    def collect(self) -> Iterator[Metric]:
        """Yield the current metrics. Prometheus's client calls this for each scrape."""
        with self._dispatcher.lock:
            state = self._dispatcher.snapshot(time.monotonic())
            rounds = list(self._dispatcher.run.history.rounds)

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
