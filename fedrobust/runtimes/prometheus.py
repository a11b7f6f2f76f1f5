"""Serve a process's figures to Prometheus, at ``server.metrics`` or at a node's ``metrics``."""

from collections.abc import Callable, Iterable, Iterator

from prometheus_client import CollectorRegistry, start_http_server
from prometheus_client.core import GaugeMetricFamily, Metric

from fedrobust.runtimes import sockets
from fedrobust.tracking.tracker import Tracker

_GAUGES = {
    "loss": "The shared adapter's loss on held-out rows.",
    "accuracy": "The shared adapter's exact match on held-out rows.",
    "weight": "This member's weight in the last merge.",
    "update_bytes": "The size of the last merge's updates, or of this member's last one.",
    "adapter_bytes": "The size of the last shared adapter.",
}


class MetricsServer:
    """A Prometheus collector of a tracker's latest figures, with the server that exposes it.

    Args:
        key: The setting that gave ``address``, for an error.
        more_metrics: Returns further metrics, whenever Prometheus asks for them.
    """

    def __init__(
        self,
        address: str,
        key: str,
        tracker: Tracker,
        more_metrics: Callable[[], Iterable[Metric]] = tuple,
    ) -> None:
        self._tracker = tracker
        self._more_metrics = more_metrics
        registry = CollectorRegistry()
        registry.register(self)
        sockets.listen(address, key).close()  # a clear error, if the port is taken
        host, port = sockets.split_address(address)
        self._server, _ = start_http_server(port, host, registry)

    def close(self) -> None:
        self._server.shutdown()
        self._server.server_close()

    def collect(self) -> Iterator[Metric]:
        """Yield the current metrics. This runs whenever Prometheus reads ``/metrics``."""
        latest = self._tracker.latest
        for name, description in _GAUGES.items():
            if name in latest:
                yield GaugeMetricFamily(f"fedrobust_{name}", description, latest[name])
        yield from self._more_metrics()
