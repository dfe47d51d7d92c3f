"""Which of dcgm-exporter's GPUs each replica ran on, and what they drew."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from perwatt.audit import names
from perwatt.audit.names import label
from perwatt.audit.replicas import Replica
from perwatt.audit.selector import one_of
from perwatt.audit.series import Grid, Labels, Mask, Reading, Series, Source, Values
from perwatt.gpu.dcgm_series import SERIES

GPUS_A_QUERY = 128  # Their UUIDs fit the 8 kB that proxies allow a URL.
MOST_WATTS = 5000  # More than this is one of DCGM's blanks, or a counter that jumped.
LEAST_MODEL_BYTES = 1 << 30  # A GPU with less in use holds no model.
# MIG slices, containers and scrape jobs each repeat a GPU's figure, so none of them may be summed over.
_OF_GPU = (
    *(*names.UUID, *names.CLUSTER, *names.NAMESPACE, *names.POD, *names.HOST, *names.SCRAPER),
    *("modelName", *names.ADDRESS, "GPU_I_ID", "container", "exported_container", "DCGM_FI_DRIVER_VERSION"),
)


@dataclass(frozen=True)
class Joined:
    reported: Mask  # the steps in which any of the fleet's GPUs was scraped
    by_host: int  # GPUs that no pod label tied to a replica
    others: int  # GPUs that Prometheus has, and that no replica used


class _Owners:
    """Finds the replicas that a GPU's series may belong to."""

    def __init__(self, replicas: Sequence[Replica]) -> None:
        self._by_name: defaultdict[str, list[Replica]] = defaultdict(list)
        self._by_host: defaultdict[str, list[Replica]] = defaultdict(list)
        for replica in replicas:
            self._by_name[replica.name].append(replica)
            for host in replica.hosts:
                self._by_host[host].append(replica)

    def by_pod(self, labels: Labels) -> list[Replica]:
        """A GPU's series may carry the exporter's own namespace beside its workload's."""
        spellings = ["exported_namespace"] if labels.get("exported_namespace") else names.NAMESPACE
        namespaces = {labels[name] for name in spellings if labels.get(name)}
        # A LeaderWorkerSet names its workers after their leader, which alone has the engine's metrics.
        pod, leader = _workload(labels), re.sub(r"(?<=\d)-\d+$", "", _workload(labels))
        named = _in_cluster(self._by_name.get(pod) or self._by_name.get(leader, []), labels)
        return [replica for replica in named if not namespaces or replica.service.namespace in ("", *namespaces)]

    def by_host(self, labels: Labels) -> list[Replica]:
        near = (replica for host in sorted(names.hosts_in(labels)) for replica in self._by_host.get(host, []))
        return _in_cluster(dict.fromkeys(near), labels)

    def settle(self, replicas: Iterable[Replica]) -> None:
        """These have GPUs of their own, so the other GPUs of their hosts are spare."""
        for replica in replicas:
            for host in replica.hosts:
                self._by_host[host] = [other for other in self._by_host[host] if other is not replica]


def join_gpus(source: Source, replicas: Sequence[Replica], grid: Grid) -> Joined:
    """Fill in each replica's `power_w`, `gpus` and `gpu_name`, by pod where the exporter knows it, or else by host."""
    owners, metrics = _Owners(replicas), _present(source, "power_w") or _present(source, "energy_j")
    known = [labels for metric in metrics for labels in source.labels(metric, ()) if _uuid(labels)]
    owners.settle({replica for labels in known for replica in owners.by_pod(labels)})
    # A pod label that is none of the replicas' is other work, unless the replicas are not known by their pods.
    hosted = [labels for labels in known if any(not _workload(labels) or ":" in r.name for r in owners.by_host(labels))]
    in_use = _holding_models(source, hosted, grid)
    wanted = [labels for labels in known if owners.by_pod(labels) or _uuid(labels) in in_use]
    draws: defaultdict[str, Values] = defaultdict(grid.blank)
    claims: defaultdict[str, dict[Replica, Mask]] = defaultdict(dict)
    for series in _power(source, wanted, grid):
        uuid = _uuid(series.labels)
        draws[uuid] = np.fmax(draws[uuid], series.values)
        for replica in owners.by_pod(series.labels):
            claims[uuid][replica] = claims[uuid].get(replica, False) | ~np.isnan(series.values)
    described = {_uuid(labels): labels for labels in wanted}
    counts: Counter[Replica] = Counter()
    by_host = [uuid for uuid in sorted(in_use & draws.keys()) if uuid not in claims]
    for uuid in sorted(by_host, key=lambda uuid: -np.nanstd(draws[uuid])):
        claims[uuid] = _claims_on_host(draws[uuid], owners.by_host(described[uuid]), counts)
        counts.update(claims[uuid].keys())
    _share_out(claims, draws, described)
    reported = np.any([~np.isnan(values) for values in (grid.blank(), *draws.values())], axis=0)
    return Joined(reported, len(by_host), len({_uuid(labels) for labels in known} - claims.keys()))


def _uuid(labels: Labels) -> str:
    return label(labels, names.UUID)


def _workload(labels: Labels) -> str:
    """The pod that uses the GPU. For a free GPU, the label is empty or names the exporter's own pod."""
    return next((pod for name in names.POD if (pod := labels.get(name)) and "dcgm" not in pod), "")


def _in_cluster(replicas: Iterable[Replica], labels: Labels) -> list[Replica]:
    cluster = label(labels, names.CLUSTER)
    return [replica for replica in replicas if not cluster or replica.service.cluster in ("", cluster)]


def _present(source: Source, quantity: str) -> list[str]:
    return [metric for metric in SERIES[quantity] if metric in source.metrics]


def _read(source: Source, reading: Reading, quantity: str, gpus: Sequence[Labels], grid: Grid) -> Iterator[Series]:
    """Only these GPUs are asked for: the same Prometheus may hold thousands that do other work."""
    for spelling in names.UUID:
        uuids = sorted({labels[spelling] for labels in gpus if spelling in labels})
        for at in range(0, len(uuids), GPUS_A_QUERY):
            only = [one_of(spelling, uuids[at : at + GPUS_A_QUERY])]
            for metric in _present(source, quantity):
                for series in source.read(reading, [metric], only, _OF_GPU, grid):
                    yield Series(series.labels, series.values * np.float32(SERIES[quantity][metric]))


def _power(source: Source, gpus: Sequence[Labels], grid: Grid) -> Iterator[Series]:
    """From the energy counter, which misses nothing between scrapes. A GPU whose counter is stuck has the gauge."""
    ways: tuple[tuple[Reading, str], ...] = (("rate", "energy_j"), ("mean", "power_w"))
    for reading, quantity in ways:
        done = set()
        for series in _read(source, reading, quantity, gpus, grid):
            if (sound := (series.values > 0) & (series.values < MOST_WATTS)).any():
                done.add(_uuid(series.labels))
                yield Series(series.labels, np.where(sound, series.values, np.nan).astype(np.float32))
        gpus = [labels for labels in gpus if _uuid(labels) not in done]


def _holding_models(source: Source, gpus: Sequence[Labels], grid: Grid) -> set[str]:
    """The UUIDs of those that had memory in use, or that do not report it."""
    most: defaultdict[str, float] = defaultdict(float)
    for series in _read(source, "last", "memory_used_bytes", gpus, grid):
        uuid = _uuid(series.labels)
        most[uuid] = max(most[uuid], float(np.nanmax(series.values, initial=0)))
    return {uuid for uuid in map(_uuid, gpus) if most.get(uuid, LEAST_MODEL_BYTES) >= LEAST_MODEL_BYTES}


def _claims_on_host(draw: Values, replicas: Sequence[Replica], counts: Counter[Replica]) -> dict[Replica, Mask]:
    """A GPU goes to the replica whose load its power follows. Outside that one's life, it goes to the next best."""
    claims, free = {}, ~np.isnan(draw)
    for replica in sorted(replicas, key=lambda each: (-round(_likeness(draw, each), 2), counts[each])):
        seen = np.flatnonzero(replica.present)
        life = np.zeros_like(free)
        life[seen[0] : seen[-1] + 1] = True
        if (own := life & free).sum() > life.sum() / 2:
            claims[replica], free = own, free & ~own
    return claims


def _likeness(draw: Values, replica: Replica) -> float:
    """The correlation of a GPU's power with a replica's load. An idle replica suits a GPU that follows no other."""
    both = replica.present & ~np.isnan(draw)
    watts, load = draw[both], np.sqrt(replica.rate("output_tokens")[both])
    if both.sum() < 3 or load.std() == 0:
        return 0.5
    return float(np.corrcoef(watts, load)[0, 1]) if watts.std() > 0.01 * watts.mean() else 0.0


def _share_out(claims: dict[str, dict[Replica, Mask]], draws: dict[str, Values], described: dict[str, Labels]) -> None:
    """Replicas that share a GPU divide its power."""
    last_steps: defaultdict[Replica, dict[str, int]] = defaultdict(dict)
    for uuid, claimants in claims.items():
        sharers = np.maximum(np.sum(list(claimants.values()), axis=0), 1)
        for replica, steps in claimants.items():
            with_this = np.nan_to_num(replica.power_w) + draws[uuid] / sharers
            replica.power_w = np.where(steps, with_this, replica.power_w).astype(np.float32)
            last_steps[replica][uuid] = int(np.flatnonzero(steps)[-1])
    for replica, steps_by_gpu in last_steps.items():
        # A pod that kept its name may have moved, so its GPUs are those that it held together at the last.
        last = max(steps_by_gpu.values())
        replica.gpus = sorted(uuid for uuid, step in steps_by_gpu.items() if step >= last - 1)
        replica.gpu_name = described[replica.gpus[0]].get("modelName", "")
