"""Totals that only grow, from counters that restart, stall or go missing. It has no clock and does no I/O."""

from collections import Counter, deque
from collections.abc import Mapping, Sequence

from msgspec import Struct
from msgspec.structs import replace

from perwatt.analysis.speculation import step_yield
from perwatt.records.engine import EngineSample
from perwatt.records.gpu import GpuSample
from perwatt.records.watch_status import Rates

COUNTERS = (
    "prompt_tokens",
    "output_tokens",
    "finished",
    "first_tokens",
    "ttft_total_s",
    "decode_total_s",
    "accepted_tokens",
)
SEVERAL_SERVERS = "several servers answer at this address, so their counters can't be added up: give each its own --url"
STEADY_SCRAPES = 12  # An address is taken for one server once the same process has answered this many in a row.
MOST_TOKENS_PER_S = 100_000  # No data-parallel rank generates faster, so a larger jump is another process's counter.
CLOCK_SLACK_S = 5.0  # A server's start time is on its own clock.


class Scrape(Struct, frozen=True, kw_only=True):
    ranks: Mapping[str, EngineSample] = {}
    started: str | None = None  # The process's start time, which identifies it.
    age_s: float | None = None  # How long that process has run.
    fault: str | None = None

    @property
    def t_s(self) -> float:
        """Seconds since the watch began."""
        return max(sample.t_s for sample in self.ranks.values())


class EngineTotals:
    """What the server at one address has done since the watch began."""

    def __init__(self) -> None:
        self.totals: dict[str, float] = {}
        self.restarts = 0
        self._last: Scrape | None = None
        self._earlier_starts: deque[str] = deque(maxlen=100)
        self._scrapes_since_switch = STEADY_SCRAPES
        self._had_outage = self._several_servers = False

    def add(self, scrape: Scrape) -> Scrape:
        """Count a scrape, and return it. Where the address turns out to be a load balancer's, return that fault."""
        if not scrape.ranks:
            self._had_outage = True
            return scrape
        last = self._last
        switched = last is not None and _is_other_process(last, scrape)
        same_process = last if not switched else None
        # What a process did before we could have seen it has no energy to set beside it, and is not counted.
        from_zero = same_process is not None or _began_since(last, scrape)
        if last and switched:
            self._note_switch(last, scrape, is_new=from_zero and scrape.age_s is not None)
        else:
            self._scrapes_since_switch += 1
            self._several_servers &= self._scrapes_since_switch < STEADY_SCRAPES
        # A rank that one scrape lacks must not count from zero in the next.
        before = same_process.ranks if same_process else {}
        self._last = replace(scrape, ranks={**before, **scrape.ranks})
        if self._several_servers:
            return Scrape(fault=SEVERAL_SERVERS)
        self.restarts += switched
        for rank, sample in scrape.ranks.items():
            for counter in COUNTERS:
                if (now := getattr(sample, counter)) is not None:
                    start = (getattr(before.get(rank), counter, None) or 0) if from_zero else now
                    self.totals[counter] = self.totals.get(counter, 0) + now - start
        return scrape

    def _note_switch(self, last: Scrape, scrape: Scrape, *, is_new: bool) -> None:
        """A process that has ended never answers again, and an engine can't restart twice with no outage between."""
        too_soon = self._scrapes_since_switch < STEADY_SCRAPES and not (self._had_outage or is_new)
        came_back = scrape.started != last.started and scrape.started in self._earlier_starts
        self._several_servers |= too_soon or came_back
        if last.started:
            self._earlier_starts.append(last.started)
        self._scrapes_since_switch, self._had_outage = 0, False


def counters_fell(last: Scrape, scrape: Scrape) -> bool:
    pairs = [(last.ranks[rank], sample) for rank, sample in scrape.ranks.items() if rank in last.ranks]
    growing = COUNTERS[:-1]  # SGLang's accepted tokens are a difference of two counters, which a scrape can split.
    return any((getattr(now, c) or 0) < (getattr(before, c) or 0) for before, now in pairs for c in growing)


def _is_other_process(last: Scrape, scrape: Scrape) -> bool:
    """The start time is compared too, since a busy engine's new counters can pass its old ones between two scrapes."""
    if last.started and scrape.started:
        return last.started != scrape.started or counters_fell(last, scrape)
    return counters_fell(last, scrape) or not _could_grow(last.ranks, scrape, scrape.t_s - last.t_s)


def _began_since(last: Scrape | None, scrape: Scrape) -> bool:
    """Whether the process started after the last scrape, or after the watch began if this is the first."""
    if last is None:
        return scrape.age_s is not None and 0 <= scrape.age_s <= scrape.t_s
    gap_s = scrape.t_s - last.t_s
    is_young = scrape.age_s is None or scrape.started == last.started or scrape.age_s <= gap_s + CLOCK_SLACK_S
    return is_young and _could_grow({}, scrape, gap_s)


def _could_grow(before: Mapping[str, EngineSample], scrape: Scrape, seconds: float) -> bool:
    """Whether one process could have generated the difference in that time."""
    return all(
        (sample.output_tokens or 0) - ((rank in before and before[rank].output_tokens) or 0)
        <= MOST_TOKENS_PER_S * max(1, seconds)
        for rank, sample in scrape.ranks.items()
    )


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

    def add(
        self, t_s: float, samples: Mapping[str, GpuSample], scrapes: Mapping[str, Scrape], *, mark: bool
    ) -> dict[str, Scrape]:
        """Count one round, and return its scrapes with a fault in place of any that can't be counted.

        `samples` holds the GPUs that gave their power or their energy. Rates are taken between rounds with `mark` set.
        """
        for uuid, gpu in self.gpus.items():
            gpu.add(samples.get(uuid))
        checked = {name: engine.add(scrapes[name]) for name, engine in self.engines.items()}
        if mark:
            self._mark(t_s, samples, checked)
        return checked

    def _mark(self, t_s: float, samples: Mapping[str, GpuSample], scrapes: Mapping[str, Scrape]) -> None:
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
    prompt, output, finished, first, ttft_s, decode_s, accepted = map(grown.get, COUNTERS)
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
        tokens_per_step=None if accepted is None else step_yield((output or 0) - (first or 0), accepted),
    )


def _per(amount: float | None, count: float | None) -> float | None:
    return amount / count if amount is not None and count and count > 0 else None
