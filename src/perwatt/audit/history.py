"""A fleet's history: for each model, its replicas' load and power in each step, with the gaps in the scrapes mended."""

import time
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TypeVar

import numpy as np

from perwatt.audit import names
from perwatt.audit.gpus import Joined, join_gpus
from perwatt.audit.prometheus import Prometheus
from perwatt.audit.replicas import Replica, Service, read_replicas
from perwatt.audit.saved import SavedReplies
from perwatt.audit.selector import Matcher, format_matchers
from perwatt.audit.series import Grid, Mask, Source, Values, fine_grid, grid_for
from perwatt.audit.traffic import Sampled, sample_traffic
from perwatt.host.files import expanded
from perwatt.net.url import is_address
from perwatt.records.errors import InputError
from perwatt.records.note import Note
from perwatt.records.units import format_seconds
from perwatt.workload.levels import OUTPUT_WORK

DEFAULT_SINCE_S, LONGEST_SINCE_S = 7 * 86400.0, 92 * 86400.0
LONGEST_MENDED_S = 3600  # A replica that is silent for longer is taken to be gone.
LEAST_STEPS = 3

Tokens = TypeVar("Tokens", float, Values)


@dataclass(eq=False)
class ModelHistory:
    """The replicas that serve one model in one place, on one kind of hardware."""

    service: Service
    replicas: list[Replica]  # all that there were
    grid: Grid
    covered: Mask  # the steps of which anything is known
    swings: Values  # a row for each step: the rate in each of its minutes, over its mean
    sampled: Sampled

    @cached_property
    def current(self) -> list[Replica]:
        """Those at the end of the period."""
        return [replica for replica in self.replicas if replica.present[np.flatnonzero(self.covered)[-1]]]

    @cached_property
    def latest(self) -> Replica:
        """One that stands for the model's hardware and engine."""
        metered = [replica for replica in self.replicas if replica.gpus] or self.replicas
        return max(metered, key=lambda replica: (np.flatnonzero(replica.present)[-1], len(replica.gpus)))

    @cached_property
    def counts(self) -> Values:
        """The replicas in each step."""
        counts: Values = np.sum([replica.present for replica in self.replicas], axis=0, dtype=np.float32)
        return counts

    def total(self, counter: str) -> Values:
        total: Values = sum((replica.rate(counter) for replica in self.replicas), np.zeros(self.grid.count))
        return total

    def mean(self, values: Values) -> float:
        return float(values[self.covered].mean())

    def mean_tokens(self, counter: str) -> float:
        """Of a request: "prompt_tokens" or "output_tokens"."""
        requests = self.mean(self.total("finished"))
        return self.mean(self.total(counter)) / requests if requests else 0.0

    @cached_property
    def minutes(self) -> Values:
        """Requests a second, in the shape of `swings`."""
        return (self.total("finished") * self.covered)[:, None] * self.swings

    @cached_property
    def request_work(self) -> float:
        """The work of a request of the mean lengths."""
        return max(1.0, work_of(self.mean_tokens("prompt_tokens"), self.mean_tokens("output_tokens")))

    def load_of(self, replica: Replica) -> Values:
        """In requests of the mean lengths a second, so that an hour of long prompts counts for more."""
        return work_of(replica.rate("prompt_tokens"), replica.rate("output_tokens")) * self.covered / self.request_work

    @cached_property
    def demand(self) -> Values:
        """The load of all replicas, in the shape of `swings`."""
        return sum(map(self.load_of, self.replicas), np.zeros(self.grid.count))[:, None] * self.swings


def work_of(prompt_tokens: Tokens, output_tokens: Tokens) -> Tokens:
    return prompt_tokens + OUTPUT_WORK * output_tokens


@dataclass(frozen=True)
class History:
    models: list[ModelHistory]
    grid: Grid
    covered: Mask
    scrape_s: float
    notes: list[Note]


def open_source(given: Sequence[str], since_s: float | None) -> Source:
    """One URL, or any number of saved replies."""
    if since_s is not None and not 0 < since_s <= LONGEST_SINCE_S:
        raise InputError(f"--since must be above 0, and at most {LONGEST_SINCE_S / 86400:.0f} days.")
    if not (urls := [text for text in given if is_address(text)]):
        return SavedReplies([expanded(text) for text in given], since_s)
    if len(given) > 1:
        raise InputError("--prometheus takes one URL, or any number of saved replies.")
    return Prometheus(urls[0], since_s or DEFAULT_SINCE_S)


def read_history(source: Source, only: Sequence[Matcher], *, with_gpus: bool = True) -> History:
    running = names.metrics_for("running", source.metrics)
    if not (running and (period := source.find_period(running, only))):
        matching = f" that match {format_matchers(only)}" if only and running else ""
        raise InputError(
            f"{source.name} has no vLLM or SGLang metrics{matching} in this period (such as "
            "vllm:num_requests_running); check that the engines are scraped, and --since and --match."
        )
    grid = grid_for(period)
    replicas = [replica for replica in read_replicas(source, only, grid) if replica.present.any()]
    scraped = np.any([np.zeros(grid.count, bool), *(replica.present for replica in replicas)], axis=0)
    if np.count_nonzero(scraped) < LEAST_STEPS:
        raise InputError(f"{source.name} has too few scrapes of the engines to show a rate; let it collect for longer.")
    _check_counters(source, replicas)
    joined = join_gpus(source, replicas, grid) if with_gpus else Joined(scraped, 0, 0)
    _mend(replicas, joined.reported, grid)
    covered = _covered(replicas, joined.reported)
    swings = _swings(source, only, grid, fine_grid(grid, period))
    sampled = sample_traffic(source, only, grid)
    models = [
        ModelHistory(service, group, grid, covered, swings[service], sampled[service])
        for service, group in _groups(replicas, int(np.flatnonzero(covered)[-1]))
    ]
    return History(models, grid, covered, period.scrape_s, list(_notes(source, grid, covered, joined)))


def _check_counters(source: Source, replicas: Sequence[Replica]) -> None:
    """Without them a busy model would look idle. SGLang has none until its first request ends."""
    for service in {replica.service for replica in replicas if np.count_nonzero(replica.running > 0) >= LEAST_STEPS}:
        for counter, what in (
            ("finished", "requests"),
            ("prompt_tokens", "prompt tokens"),
            ("output_tokens", "tokens"),
        ):
            if all(np.isnan(replica.rates[counter]).all() for replica in replicas if replica.service == service):
                raise InputError(
                    f"{source.name} shows requests running for {service.model}, but no counter of its {what}; "
                    "check that no rule drops the engine's metrics."
                )


def _silences(present: Mask) -> Iterator[tuple[int, int]]:
    """Each run of steps without a scrape that has one on both sides: its first step, and the one after its last."""
    seen = np.flatnonzero(present)
    for at in np.flatnonzero(np.diff(seen) > 1):
        yield int(seen[at]) + 1, int(seen[at + 1])


def _short_silences(present: Mask, grid: Grid) -> list[tuple[int, int]]:
    longest = max(LONGEST_MENDED_S // grid.step_s, 1)
    return [(first, past) for first, past in _silences(present) if past - first <= longest]


def _mend(replicas: Sequence[Replica], reported: Mask, grid: Grid) -> None:
    """Bridge the short gaps in the scrapes. The steps on either side of one are short of scrapes too.

    A replica that alone was silent was restarting, and the others took its load. Where all were silent, the scrapes
    failed and the load went on.
    """
    counted = np.any([~np.isnan(replica.rates["output_tokens"]) for replica in replicas], axis=0)
    outages = _short_silences(counted, grid)
    for replica in replicas:
        for first, past in _short_silences(replica.present, grid):
            replica.running[first:past] = np.inf  # It was there, and it is not known to have been idle.
        for first, past in _silences(~np.isnan(replica.power_w)):
            if replica.present[first:past].all() or not reported[first:past].any():
                replica.power_w[first - 1 : past + 1] = np.nan  # The model's other steps will stand in for these.
        for first, past in outages:
            if replica.present[first:past].all():
                for values in replica.rates.values():
                    _bridge(values, first - 1, past + 1)


def _bridge(values: Values, first: int, past: int) -> None:
    """Fill these steps with a line between the means of a few on each side."""
    reach = max(1, (past - first) // 4)
    sides = [side[~np.isnan(side)] for side in (values[max(0, first - reach) : first], values[past : past + reach])]
    if means := [side.mean() for side in sides if side.size]:
        values[first:past] = np.linspace(means[0], means[-1], past - first)


def _covered(replicas: Sequence[Replica], reported: Mask) -> Mask:
    """Where GPUs reported and no engine did, the fleet was scaled to zero. Where nothing did, nothing is known."""
    present = np.any([replica.present for replica in replicas], axis=0)
    held = np.any([~np.isnan(replica.power_w) for replica in replicas], axis=0)
    first, last = np.flatnonzero(present)[[0, -1]]
    covered: Mask = present | (reported & ~held)
    # The step in which the scrapes begin, or begin again, has only a part of its load.
    covered[: first + 1] = covered[last + 1 :] = False
    for silent, past in list(_silences(covered)):
        covered[silent - 1], covered[past] = False, past == last
    return covered


def _swings(source: Source, only: Sequence[Matcher], grid: Grid, fine: Grid) -> defaultdict[Service, Values]:
    parts = grid.step_s // fine.step_s
    swings: defaultdict[Service, Values] = defaultdict(lambda: np.ones((grid.count, parts), np.float32))
    # A first token follows its request closely, while the ends of long replies smear a burst out.
    metrics = names.metrics_for("first_tokens", source.metrics) or names.metrics_for("finished", source.metrics)
    for series in source.read("rate", metrics if parts > 1 else [], only, names.OF_MODEL, fine):
        rates = series.values.reshape(grid.count, parts)
        means = rates.mean(axis=1, keepdims=True)  # NaN for a step with a gap, which is then taken to be even
        np.divide(rates, means, out=swings[Service.of(series.labels)], where=means > 0)
    return swings


def _groups(replicas: Sequence[Replica], last_step: int) -> Iterator[tuple[Service, list[Replica]]]:
    """A model that ends the period on several kinds of hardware is several. Earlier kinds go with the commonest."""
    by_service: defaultdict[Service, list[Replica]] = defaultdict(list)
    for replica in replicas:
        by_service[replica.service].append(replica)
    for service, own in sorted(by_service.items()):
        kinds = Counter(hardware_of(replica) for replica in own if replica.gpus and replica.present[last_step])
        commonest = max(kinds, key=kinds.__getitem__, default=None)
        groups = defaultdict(list)
        for replica in own:
            groups[hardware_of(replica) if hardware_of(replica) in kinds else commonest].append(replica)
        yield from ((service, group) for group in groups.values())


def hardware_of(replica: Replica) -> tuple[str, int]:
    return replica.gpu_name, len(replica.gpus)


def _notes(source: Source, grid: Grid, covered: Mask, joined: Joined) -> Iterator[Note]:
    if source.warnings:
        yield Note(
            "partial-replies",
            "warning",
            f'{source.name} gave only part of its data ("{source.warnings[0]}"). Replicas, load and energy may be '
            "missing, so remove no replica on this audit.",
        )
    first, last = np.flatnonzero(covered)[[0, -1]]
    if gaps_s := int(np.count_nonzero(~covered[first:last])) * grid.step_s:
        yield Note(
            "gaps", "advice", f"Nothing was scraped for {format_seconds(gaps_s)}. The means leave that time out."
        )
    if isinstance(source, Prometheus) and (ago_s := time.time() - grid.ends_s[last]) > LONGEST_MENDED_S + grid.step_s:
        yield Note("ends-early", "warning", f"The engines were last scraped {format_seconds(ago_s)} ago.")
    if joined.by_host:
        yield Note(
            "joined-by-host",
            "advice",
            f"{joined.by_host} GPUs have no pod label of a replica, and were matched to replicas by host. Any other "
            "work on them is counted too.",
        )
    if joined.others and not joined.reported.any():
        yield Note(
            "gpus-unmatched",
            "warning",
            f"{source.name} has {joined.others} GPUs, but none has the pod or the host of a replica. Let dcgm-exporter "
            "add pod labels with DCGM_EXPORTER_KUBERNETES=true, or give the engines' series a `node` label.",
        )
    elif joined.others:
        yield Note("other-gpus", "detail", f"{joined.others} more GPUs ran none of these replicas and are not counted.")
