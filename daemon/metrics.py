"""What Prometheus scrapes. The set of series depends on the config alone, never on what candidates are called."""

from collections.abc import Iterator

from prometheus_client.core import CollectorRegistry, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from interlock.daemon.lifecycle import State
from interlock.daemon.service import Service


class _Ledger(Collector):
    def __init__(self, service: Service) -> None:
        self.service = service

    def collect(self) -> Iterator[Metric]:
        counts = self.service.ledger.counts()
        candidates = GaugeMetricFamily("interlock_candidates", "Models in each state.", labels=["slot", "state"])
        for slot in self.service.registry.slots:
            for state in State:
                candidates.add_metric([slot, state], counts.get((slot, state), 0))
        yield candidates


def collector_for(service: Service) -> CollectorRegistry:
    registry = CollectorRegistry()
    registry.register(_Ledger(service))
    return registry
