"""The service's requests and the scheduler's counters, for Prometheus."""

from collections.abc import Iterator

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

import taskgraph as tg

OUTCOMES = {200: "answered", 429: "busy", 499: "abandoned", 503: "failed", 504: "late"}
"""By status. Any other is "refused"."""
BUCKETS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60)

# Each metric's name, and its field of `tg.Stats`.
GAUGES = {name: name for name in ("device_bytes", "peak_device_bytes", "pending_nodes")}
COUNTERS = {
    "kernels": "kernels_executed",
    "compiles": "cache_misses",
    "submissions": "submissions",
    "allocations": "memory_allocations",
    "failed_nodes": "failed_nodes",
    "cancelled_nodes": "cancelled_nodes",
    "transferred_bytes": "total_data_transferred",
    "spilled_bytes": "spilled_bytes",
    "restored_bytes": "restored_bytes",
    "disk_bytes": "disk_bytes",
    "busy_seconds": "total_execution_time",
    "memory_wait_seconds": "memory_wait_time",
}


class SchedulerCollector(Collector):
    """Reads the scheduler at each scrape, so requests pay nothing for it."""

    def __init__(self, gpu: tg.Scheduler) -> None:
        self._gpu = gpu

    def collect(self) -> Iterator[Metric]:
        stats = self._gpu.stats()
        for family, fields in (GaugeMetricFamily, GAUGES), (CounterMetricFamily, COUNTERS):
            for name, field in fields.items():
                yield family(f"taskgraph_{name}", f"Stats.{field}", getattr(stats, field))
        yield GaugeMetricFamily("taskgraph_live_buffers", "Spilled ones too", len(self._gpu.memory()))


class Metrics:
    def __init__(self, gpu: tg.Scheduler) -> None:
        self.registry = registry = CollectorRegistry()
        registry.register(SchedulerCollector(gpu))
        ProcessCollector(registry=registry)
        self._requests = Counter("requests", "Requests that ended", ["route", "outcome"], registry=registry)
        self._seconds = Histogram("request_seconds", "Latency", ["route"], registry=registry, buckets=BUCKETS)

    def record(self, route: str, status: int, seconds: float) -> None:
        self._requests.labels(route, OUTCOMES.get(status, "refused")).inc()
        self._seconds.labels(route).observe(seconds)
