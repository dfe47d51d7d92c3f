"""Beside the job, on a thread: the GPUs' meter and the line of progress."""

import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from msgspec.structs import replace

from perwatt.analysis.gpu_series import gpu_energy
from perwatt.feed.job import Job
from perwatt.gpu.sampler import GpuReader, Meter, sampling
from perwatt.records.gpu import GpuHistory
from perwatt.records.units import format_seconds
from perwatt.wording.phrases import number

TICK_S = 1.0
RATE_TICKS = 60
STRETCH_S = 300.0  # a job can run for days, so only the samples of the last two stretches are kept


class Watch:
    def __init__(self, job: Job, sources: Sequence[GpuReader], show: Callable[[str], None]) -> None:
        self.joules: float | None = 0.0 if sources else None
        self.histories: list[GpuHistory] = []
        self._job, self._sources, self._show = job, sources, show
        self._recent = deque([(0.0, 0, 0)], maxlen=RATE_TICKS)  # the time, rows and tokens

    @contextmanager
    def running(self) -> Iterator[None]:
        stop = threading.Event()
        thread = threading.Thread(target=self._follow, args=(stop,), name="feed-watch", daemon=True)
        thread.start()
        try:
            yield
        finally:
            stop.set()
            thread.join()

    def _follow(self, stop: threading.Event) -> None:
        began_s = 0.0
        while True:
            with sampling(self._sources, self._job.origin) as meter:
                while meter.now_s() < began_s + STRETCH_S and not stop.wait(TICK_S):
                    self._show(self._line(meter))
                ended_s, last = meter.now_s(), stop.is_set()
            self._keep(meter.histories(), began_s, ended_s)
            began_s = ended_s
            if last:
                return

    def _keep(self, histories: list[GpuHistory], began_s: float, ended_s: float) -> None:
        for history in histories:
            joules = gpu_energy(history, (began_s, ended_s)).joules
            self.joules = None if joules is None or self.joules is None else self.joules + joules
        earlier = {h.info.uuid: [s for s in h.samples if s.t_s > began_s - STRETCH_S] for h in self.histories}
        self.histories = [replace(h, samples=earlier.get(h.info.uuid, []) + h.samples) for h in histories]

    def _line(self, meter: Meter) -> str:
        job, tally, total = self._job, self._job.tally, self._job.source.total
        now = (time.monotonic() - job.origin, tally.ok + tally.failed, tally.output_tokens or 0)
        span_s, rows, tokens = (new - old for new, old in zip(now, self._recent[0], strict=True))
        self._recent.append(now)
        done = now[1] + job.source.skipped
        parts = [f"{done:,} of {total:,} done" if total else f"{done:,} done"]
        if tally.failed:
            parts.append(f"{tally.failed:,} failed")
        if all(replica.fault for replica in job.replicas):
            return ", ".join([*parts, "waiting for a server"])
        parts.append(number(rows / span_s, "requests/s"))
        if tokens:
            parts.append(number(tokens / span_s, "tokens/s"))
        if total and rows:
            parts.append(f"{format_seconds(max(1, round((total - done) * span_s / rows)))} left")
        parts.append(f"{sum(replica.search.in_flight for replica in job.replicas):,} in flight")
        latest = [sample.utilization_pct for history in meter.histories() for sample in history.samples[-5:]]
        if busy := [percent for percent in latest if percent is not None]:
            parts.append(f"GPU {sum(busy) / len(busy):.0f}%")
        if tokens and (joules := meter.joules(span_s)):
            parts.append(number(joules / tokens, "J/token"))
        return ", ".join(parts)
