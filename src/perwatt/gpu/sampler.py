"""Reading GPUs all through a run, each source on a thread of its own, so that a slow one delays nothing else."""

import threading
import time
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Protocol

from msgspec.structs import replace

from perwatt.records.gpu import Gpu, GpuHistory, GpuSample

LONGEST_PERIOD_S = 1.0
SAMPLES_BEFORE_THINNING = 3000  # from here the period grows with the run, to keep hours of samples small
PATIENCE_S = 3.0  # for a source's first and last reading


class GpuReader(Protocol):
    """A local GPU, or a dcgm-exporter."""

    period_s: float
    lags: bool  # it repeats its last readings until it takes new ones

    @property
    def gpus(self) -> list[Gpu]: ...

    def read(self, origin: float) -> dict[str, GpuSample]:
        """By UUID. Empty where the source did not answer."""


class _Track:
    """The samples of one GPU. One thread adds to it, and any may read."""

    def __init__(self, gpu: Gpu, lags: bool) -> None:
        self.gpu, self.lags = gpu, lags
        self.samples: list[GpuSample] = []
        self.spent: list[tuple[float, float]] = []  # (time, joules so far)
        self.still_s = 0.0
        self._last: GpuSample | None = None

    def add(self, sample: GpuSample) -> None:
        last = self._last
        if last and self.lags:
            self.still_s = max(self.still_s, sample.t_s - last.t_s)
            if replace(sample, t_s=last.t_s) == last:
                return
        self._last = sample
        if last is None and self.lags:
            return  # of unknown age: it may be from before the load
        if last and sample.event_totals_s == last.event_totals_s:
            sample = self._last = replace(sample, event_totals_s=last.event_totals_s)
        self.samples.append(sample)
        if (joules := _spent_between(last or sample, sample)) is not None:
            self.spent.append((sample.t_s, joules + (self.spent[-1][1] if self.spent else 0.0)))

    def mean_power_w(self, since_s: float) -> float | None:
        count = len(self.spent)
        first = bisect_left(self.spent, (since_s, 0.0), hi=count)
        if count - first < 2:
            return None
        (start_s, before), (end_s, after) = self.spent[first], self.spent[count - 1]
        return (after - before) / (end_s - start_s)


def _spent_between(last: GpuSample, sample: GpuSample) -> float | None:
    if sample.power_w is not None:
        return sample.power_w * (sample.t_s - last.t_s)
    if sample.energy_j is not None and last.energy_j is not None:
        return max(sample.energy_j - last.energy_j, 0.0)
    return None


class Meter:
    """What has been read so far."""

    def __init__(self, sources: Sequence[GpuReader], origin: float, idle_w: dict[str, float | None]) -> None:
        self._origin, self._idle_w = origin, idle_w
        self._tracks = {gpu.uuid: _Track(gpu, source.lags) for source in sources for gpu in source.gpus}

    def now_s(self) -> float:
        return time.monotonic() - self._origin

    def joules(self, last_s: float) -> float | None:
        """Roughly what all the GPUs spent in the last so many seconds. It is cheap, for showing a run live."""
        each = [track.mean_power_w(self.now_s() - last_s) for track in self._tracks.values()]
        return None if not each or None in each else sum(filter(None, each)) * last_s

    def histories(self) -> list[GpuHistory]:
        return [
            GpuHistory(
                info=track.gpu,
                samples=list(track.samples),
                idle_power_w=self._idle_w.get(uuid),
                refresh_s=track.still_s if track.lags else None,
            )
            for uuid, track in self._tracks.items()
        ]

    def follow(self, source: GpuReader, started: threading.Event, stop: threading.Event) -> None:
        began, ending = time.monotonic(), False
        while True:
            for uuid, sample in source.read(self._origin).items():
                self._tracks[uuid].add(sample)
            started.set()
            if ending:
                return
            thinned_s = (time.monotonic() - began) / SAMPLES_BEFORE_THINNING
            ending = stop.wait(max(source.period_s, min(thinned_s, LONGEST_PERIOD_S)))


@contextmanager
def sampling(
    sources: Sequence[GpuReader], origin: float, idle_w: dict[str, float | None] | None = None
) -> Iterator[Meter]:
    """Sample from before the block until after it. `origin` is the `time.monotonic()` that is 0 on the run's clock."""
    meter, stop = Meter(sources, origin, idle_w or {}), threading.Event()
    started = [threading.Event() for _ in sources]
    # Daemons, and waited for only so long: a call to a GPU that has hung never returns.
    threads = [
        threading.Thread(target=meter.follow, args=(source, event, stop), name="gpu-sampler", daemon=True)
        for source, event in zip(sources, started, strict=True)
    ]
    try:
        for thread in threads:
            thread.start()
        deadline = time.monotonic() + PATIENCE_S
        for event in started:
            event.wait(deadline - time.monotonic())
        yield meter
    finally:
        stop.set()
    deadline = time.monotonic() + PATIENCE_S
    for thread in threads:
        thread.join(deadline - time.monotonic())
