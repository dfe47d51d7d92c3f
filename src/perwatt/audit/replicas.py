"""Each replica that served in the period, with its load in each step."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from perwatt.audit import names
from perwatt.audit.names import label, metrics_for
from perwatt.audit.selector import Matcher
from perwatt.audit.series import Grid, Labels, Mask, Source, Values, added
from perwatt.records.study import EngineKind

# The counters that are read for each replica. The rest are read for whole models, and only in samples.
COUNTERS = ("finished", "prompt_tokens", "output_tokens", "decode_total_s")


class Service(NamedTuple):
    """One model in one place."""

    cluster: str
    namespace: str
    model: str

    @staticmethod
    def of(labels: Labels) -> "Service":
        return Service(*(label(labels, each) for each in (names.CLUSTER, names.NAMESPACE, names.MODEL)))


@dataclass(eq=False)
class Replica:
    service: Service
    name: str  # its pod, or else its address
    engine: EngineKind
    running: Values  # requests, at the end of each step
    rates: dict[str, Values]  # of COUNTERS, a second
    power_w: Values  # of all its GPUs
    place: list[Matcher]  # that tell its cluster and namespace from others
    hosts: set[str] = field(default_factory=set)
    ranks: set[str] = field(default_factory=set)  # of data parallelism
    cache_dtype: str = "auto"
    gpu_name: str = ""
    gpus: list[str] = field(default_factory=list)  # the UUIDs of those that it had last

    @property
    def present(self) -> Mask:
        return ~np.isnan(self.running)

    def rate(self, counter: str) -> Values:
        return np.nan_to_num(self.rates[counter])


def read_replicas(source: Source, only: Sequence[Matcher], grid: Grid) -> list[Replica]:
    found: dict[tuple[str, ...], Replica] = {}
    for spec in names.AUDITED_ENGINES:
        running = metrics_for("running", source.metrics, spec.kind)
        for series in source.read("last", running, only, names.OF_RANK, grid):
            if (key := _key(series.labels)) not in found:
                found[key] = _new_replica(series.labels, spec.kind, grid)
            replica = found[key]
            replica.running = np.fmax(replica.running, series.values)
            replica.hosts |= names.hosts_in(series.labels)
            replica.ranks.add(label(series.labels, names.RANK))
    for counter in COUNTERS:
        metrics = metrics_for(counter, source.metrics)
        if counter == "finished" and not metrics:
            metrics = metrics_for("first_tokens", source.metrics)
        # Ranks add up, even where each has a port of its own. Series of one rank are that rank, scraped twice.
        of_ranks: defaultdict[tuple[tuple[str, ...], str], Values] = defaultdict(grid.blank)
        for series in source.read("rate", metrics, only, names.OF_RANK, grid):
            rank = _key(series.labels), label(series.labels, names.RANK)
            of_ranks[rank] = np.fmax(of_ranks[rank], series.values)
        for (key, _), values in of_ranks.items():
            # A pod that came and went inside one step is never seen running. Its traffic is too little to matter.
            if owner := found.get(key):
                owner.rates[counter] = added(owner.rates[counter], values)
    _add_cache_dtypes(source, list(found.values()))
    return list(found.values())


def _new_replica(labels: Labels, engine: EngineKind, grid: Grid) -> Replica:
    place = [Matcher(name, "=", labels[name]) for name in (*names.CLUSTER, *names.NAMESPACE) if labels.get(name)]
    rates = {counter: grid.blank() for counter in COUNTERS}
    return Replica(Service.of(labels), _name(labels), engine, grid.blank(), rates, grid.blank(), place)


def _key(labels: Labels) -> tuple[str, ...]:
    """A pod of a StatefulSet keeps its name and changes its address. A pod may run one engine for each model."""
    return (*Service.of(labels), _name(labels))


def _name(labels: Labels) -> str:
    return labels.get("ReplicaId") or label(labels, names.POD) or label(labels, names.ADDRESS)


def _add_cache_dtypes(source: Source, replicas: Sequence[Replica]) -> None:
    """This metric has no model among its labels, so the user's matchers may not fit it."""
    dtypes = {
        (label(labels, names.NAMESPACE), _name(labels)): labels.get("cache_dtype", "auto")
        for metric in metrics_for("cache_config", source.metrics)
        for labels in source.labels(metric, ())
    }
    for replica in replicas:
        replica.cache_dtype = dtypes.get((replica.service.namespace, replica.name), "auto")
