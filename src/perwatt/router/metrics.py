"""The router's Prometheus series. No label comes from a request, so none holds a key and their number is fixed."""

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

_SECONDS = (0.001, 0.002, 0.003, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300)


class Metrics:
    def __init__(self) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)

        def counter(name: str, meaning: str, *labels: str) -> Counter:
            return Counter(name, meaning, labels, namespace="perwatt_router", registry=registry)

        def gauge(name: str, meaning: str, *labels: str) -> Gauge:
            return Gauge(name, meaning, labels, namespace="perwatt_router", registry=registry)

        def seconds(name: str, meaning: str) -> Histogram:
            return Histogram(name, meaning, namespace="perwatt_router", buckets=_SECONDS, registry=registry)

        self.requests = counter("requests", "Attempts on a replica, by status or other outcome.", "backend", "outcome")
        self.refused = counter("refused", "Error replies of the router's own.", "reason")
        self.wait = seconds("wait_seconds", "Time in the window and the queue.")
        self.first_byte = seconds("first_byte_seconds", "From a request's arrival to the first byte of its reply.")
        self.reloads = counter("reloads", "Changes to the router's file, applied or refused.", "outcome")
        self.unrecorded = counter("unrecorded", "Requests that --record could not write.")
        self.needed = gauge("replicas_needed", "Under gather, the replicas that the load needs.")
        self.healthy = gauge("backend_healthy", "1 while a replica takes requests.", "backend")
        self.breaker_open = gauge("breaker_open", "1 while a replica is out because its requests failed.", "backend")
        self.breaker_trips = counter("breaker_trips", "Times that a replica was taken out because its requests failed.")
        self.in_flight = gauge("in_flight", "Requests at a replica.", "backend")
        self.waiting = gauge("waiting", "Requests in the window or the queue.")
        self.connections = gauge("connections", "Open connections of clients.")
        self.buffered = gauge("buffered_bytes", "Request bodies in memory.")

    def forget(self, backend: str) -> None:
        """Drop a removed replica's series, or an autoscaler's changing addresses would add series without end."""
        samples = [sample for family in self.requests.collect() for sample in family.samples]
        for outcome in {sample.labels["outcome"] for sample in samples if sample.labels["backend"] == backend}:
            self.requests.remove(backend, outcome)
