"""Totals that only grow, from counters that restart, stall or go missing. It has no clock and does no I/O."""

from collections import Counter, deque
from collections.abc import Mapping, Sequence

from msgspec import Struct

from perwatt.records.engine import EngineSample
from perwatt.records.gpu import GpuSample
from perwatt.records.watch_status import Rates

COUNTERS = ("prompt_tokens", "output_tokens", "finished", "first_tokens", "ttft_total_s", "decode_total_s")


class Scrape(Struct, frozen=True, kw_only=True):
    ranks: Mapping[str, EngineSample] = {}
    started: str | None = None  # the same for as long as one process serves
    fault: str | None = None
    refused: bool = False  # nothing listened, so whatever answers next is a new process


class EngineTotals:
    def __init__(self) -> None:
        self.totals: dict[str, float] = {}
        self.restarts = 0
        self._last: Scrape | None = None
        self._was_down = False

    def add(self, scrape: Scrape) -> None:
        if not scrape.ranks:
            self._was_down |= scrape.refused
            return
        last = self._last
        restarted = last is not None and _is_new_process(last, scrape)
        for rank, sample in scrape.ranks.items():
            before = last.ranks.get(rank) if last and not restarted else None
            for counter in COUNTERS:
                if (now := getattr(sample, counter)) is not None:
                    # What an engine had made before the watch began has no energy to set beside it.
                    start = getattr(before, counter, None) or 0 if last or self._was_down else now
                    self.totals[counter] = self.totals.get(counter, 0) + now - start
        self.restarts += restarted
        # A rank that one scrape lacks must not count from zero in the next.
        kept = {} if restarted or last is None else last.ranks
        self._last = Scrape(ranks={**kept, **scrape.ranks}, started=scrape.started)


def _is_new_process(last: Scrape, scrape: Scrape) -> bool:
    """By its start time too, since a busy engine's counters can pass their old values between two scrapes."""
    pairs = [(last.ranks[rank], sample) for rank, sample in scrape.ranks.items() if rank in last.ranks]
    fell = any((getattr(now, c) or 0) < (getattr(before, c) or 0) for before, now in pairs for c in COUNTERS)
    return fell or (None not in (last.started, scrape.started) and last.started != scrape.started)


class GpuTotal:
    """The counter has the last word. While it stands still, as dcgm-exporter's does, power bridges the time."""

    def __init__(self) -> None:
        self.joules = self._counted_j = self._bridged_j = 0.0
        self._counter_j: float | None = None
        self._last: GpuSample | None = None

    def add(self, sample: GpuSample | None) -> None:
        last, self._last = self._last, sample
        if sample is None:
            return
        if last and last.power_w and sample.power_w:
            self._bridged_j += (last.power_w + sample.power_w) / 2 * (sample.t_s - last.t_s)
        if sample.energy_j is not None and sample.energy_j != self._counter_j:
            grew = self._counter_j is not None and sample.energy_j > self._counter_j  # else the driver was reloaded
            self._counted_j += sample.energy_j - (self._counter_j or 0) if grew else self._bridged_j
            self._counter_j, self._bridged_j = sample.energy_j, 0.0
        self.joules = max(self.joules, self._counted_j + self._bridged_j)


class _Mark(Struct, frozen=True, gc=False):
    t_s: float
    joules: float | None  # None unless every GPU answered
    counts: Mapping[str, float] | None  # None unless every engine answered


class Ledger:
    def __init__(self, uuids: Sequence[str], engines: Sequence[str], kept_s: float) -> None:
        self.gpus = {uuid: GpuTotal() for uuid in uuids}
        self.engines = {name: EngineTotals() for name in engines}
        self._marks: deque[_Mark] = deque()
        self._kept_s = kept_s

    def add(self, t_s: float, samples: Mapping[str, GpuSample], scrapes: Mapping[str, Scrape], *, mark: bool) -> None:
        """`samples` holds the GPUs that gave their power or their energy. Rates run from mark to mark."""
        for uuid, gpu in self.gpus.items():
            gpu.add(samples.get(uuid))
        for name, engine in self.engines.items():
            engine.add(scrapes[name])
        if not mark:
            return
        all_gpus = bool(self.gpus) and len(samples) == len(self.gpus)
        joules = sum(gpu.joules for gpu in self.gpus.values()) if all_gpus else None
        self._marks.append(_Mark(t_s, joules, self.counts() if all(s.ranks for s in scrapes.values()) else None))
        while t_s - self._marks[0].t_s > self._kept_s:
            self._marks.popleft()

    def counts(self) -> dict[str, float]:
        """Of all engines. A counter that one of them lacks is left out: a part must not pass for the whole."""
        seen = [engine.totals for engine in self.engines.values() if engine.totals]
        having = Counter(counter for totals in seen for counter in totals)
        return {counter: sum(totals[counter] for totals in seen) for counter, n in having.items() if n == len(seen)}

    def rates(self, seconds: float) -> Rates | None:
        """Over at most so many seconds up to now. Both ends must have heard from the same sources."""
        now = self._marks[-1]
        for then in self._marks:
            heard = (now.joules is None or then.joules is not None) and (now.counts is None or then.counts is not None)
            if heard and 0 < now.t_s - then.t_s <= seconds:
                return _rates(then, now)
        return None


def _rates(then: _Mark, now: _Mark) -> Rates:
    seconds = now.t_s - then.t_s
    joules = None if now.joules is None else now.joules - (then.joules or 0)
    grown = {counter: total - (then.counts or {}).get(counter, 0) for counter, total in (now.counts or {}).items()}
    prompt, output, finished, first, ttft_s, decode_s = map(grown.get, COUNTERS)
    return Rates(
        seconds=seconds,
        power_w=_per(joules, seconds),
        prompt_tokens_per_s=_per(prompt, seconds),
        output_tokens_per_s=_per(output, seconds),
        requests=finished,
        prompt_tokens=_per(prompt, first or finished),
        output_tokens=_per(output, finished),
        ttft_s=_per(ttft_s, first),
        tpot_s=_per(decode_s, output and output - (first or 0)) or None,
        joules_per_output_token=_per(joules, output),
    )


def _per(amount: float | None, count: float | None) -> float | None:
    return amount / count if amount is not None and count and count > 0 else None
