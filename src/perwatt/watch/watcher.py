"""From one round of readings after another to the status. It has no clock and does no I/O."""

from collections import deque
from collections.abc import Mapping, Sequence

from msgspec import Struct
from msgspec.structs import replace

from perwatt.analysis.pacing_time import pacing_time
from perwatt.analysis.series import column, mean
from perwatt.doctor.diagnose import diagnose
from perwatt.doctor.evidence import Evidence, Launch
from perwatt.records.engine import EngineHistory, EngineSample
from perwatt.records.finding import Finding
from perwatt.records.gpu import Gpu, GpuHistory, GpuSample
from perwatt.records.watch_status import Drift, Rates, WatchedEngine, WatchedGpu, WatchStatus
from perwatt.watch import drift
from perwatt.watch.ledger import Ledger, Scrape
from perwatt.watch.proved import Proved, work

# In windows. By default the doctor sees 2.5 minutes, which shows a hang, and drift is judged over 5.
DOCTOR_WINDOWS, DRIFT_WINDOWS = 5, 10
NO_METRICS = "it serves none of an engine's metrics"


class Round(Struct, frozen=True, kw_only=True):
    t_s: float
    gpus: Sequence[Gpu]  # all that are watched, with their present limits
    samples: Mapping[str, GpuSample]  # by UUID, of those that answered
    scrapes: Mapping[str, Scrape]  # by engine
    launches: Mapping[str, Launch] = {}
    counted: bool = True  # the energy counters were read, so that a window may begin or end here


class Watcher:
    def __init__(
        self, gpus: Sequence[Gpu], engines: Sequence[str], period_s: float, window_s: float, proved: Proved | None
    ) -> None:
        self._window_s, self._proved = window_s, proved
        self._slack_s = period_s / 2  # Rounds come a little early or late.
        self._ledger = Ledger([gpu.uuid for gpu in gpus], engines, DRIFT_WINDOWS * window_s + self._slack_s)
        self._rounds: deque[Round] = deque(maxlen=round(DOCTOR_WINDOWS * window_s / period_s) + 1)
        self._judged_s = 0.0
        self._findings: list[Finding] = []
        self._drift: list[Drift] = []
        self._saved_j: float | None = None
        self._copies, self._same_gpus = _copies(proved, len(gpus), len(engines))
        self.notes = list(_notes(proved, len(gpus), same_gpus=self._same_gpus))

    def add(self, now: Round) -> WatchStatus:
        metered = {uuid: s for uuid, s in now.samples.items() if s.power_w is not None or s.energy_j is not None}
        now = replace(now, scrapes=self._ledger.add(now.t_s, metered, now.scrapes, mark=now.counted))
        self._rounds.append(now)
        window = self._ledger.rates(self._window_s + self._slack_s)
        # Judging costs more than reading, and says little on less than a window.
        if now.counted and now.t_s - self._judged_s >= self._window_s - self._slack_s:
            evidence = self._evidence()
            self._findings = [_as_meant(finding, self._proved, now.gpus) for finding in diagnose([evidence])[0]]
            if self._proved:
                self._drift = self._drift_from(self._proved, evidence)
                self._count_saving(self._proved, self._ledger.rates(now.t_s - self._judged_s + self._slack_s))
            self._judged_s = now.t_s
        counts = self._ledger.counts() if any(scrape.ranks for scrape in now.scrapes.values()) else {}
        return WatchStatus(
            elapsed_s=now.t_s,
            gpus=[self._gpu(gpu, metered.get(gpu.uuid)) for gpu in now.gpus],
            engines=[self._engine(name, scrape) for name, scrape in now.scrapes.items()],
            prompt_tokens=counts.get("prompt_tokens"),
            output_tokens=counts.get("output_tokens"),
            window=window,
            findings=self._findings,
            drift=self._drift,
            advice=drift.advice_on(self._drift),
            estimated_saved_joules=self._saved_j,
            notes=self.notes,
        )

    def _evidence(self) -> Evidence:
        """Of the sources that answer now."""
        now, lock_mhz = self._rounds[-1], self._proved and self._proved.clock_mhz
        gpus = [
            GpuHistory(
                info=replace(gpu, locked_clock_mhz=int(lock_mhz) if lock_mhz else None),
                samples=[sample for each in self._rounds if (sample := each.samples.get(gpu.uuid))],
            )
            for gpu in now.gpus
            if gpu.uuid in now.samples
        ]
        engines = [
            EngineHistory(
                name=name if len(scrape.ranks) == 1 else f"{name} rank {rank}",
                samples=[
                    earlier.ranks[rank]
                    for earlier in (each.scrapes[name] for each in self._rounds)
                    if rank in earlier.ranks and earlier.started == scrape.started
                ],
            )
            for name, scrape in now.scrapes.items()
            for rank in scrape.ranks
        ]
        return Evidence(
            gpus=gpus,
            engines=engines,
            launch=next(iter(now.launches.values()), Launch()),
            metrics_hidden=any(scrape.fault == NO_METRICS for scrape in now.scrapes.values()),
            same_time=True,
        )

    def _drift_from(self, proved: Proved, evidence: Evidence) -> list[Drift]:
        long_s = DRIFT_WINDOWS * self._window_s
        rates = self._ledger.rates(long_s + self._slack_s)
        rates = self._as_studied(rates) if rates and rates.seconds >= long_s / 2 else None
        return [
            *(drift.traffic_drift(proved, rates) if rates else ()),
            *drift.pace_drift(proved, [engine.samples[-1] for engine in evidence.engines], rates),
            *drift.launch_drift(proved, list(self._rounds[-1].launches.values())),
            *drift.gpu_drift(proved, evidence.gpus),
        ]

    def _as_studied(self, rates: Rates) -> Rates:
        return drift.per_copy(rates if self._same_gpus else replace(rates, power_w=None), self._copies)

    def _count_saving(self, proved: Proved, rates: Rates | None) -> None:
        """Add the baseline's power at this load, less the power drawn. Loads that the study never ran add nothing."""
        if proved.simulated:  # A simulated baseline less a real draw is the simulator's error, not a saving.
            return
        if rates and (now := self._as_studied(rates)).power_w and now.output_tokens_per_s is not None:
            baseline_w = drift.expected(proved.baseline, "power_w", work(now), proved.idle_w)
            if baseline_w is not None:
                self._saved_j = (self._saved_j or 0) + (baseline_w - now.power_w) * now.seconds * self._copies

    def _gpu(self, gpu: Gpu, sample: GpuSample | None) -> WatchedGpu:
        return WatchedGpu(
            uuid=gpu.uuid,
            name=gpu.name,
            host=gpu.host,
            index=gpu.index,
            joules=self._ledger.gpus[gpu.uuid].joules if sample else None,
            power_w=sample.power_w if sample else None,
            utilization_pct=sample.utilization_pct if sample else None,
            sm_clock_mhz=sample.sm_clock_mhz if sample else None,
        )

    def _engine(self, name: str, scrape: Scrape) -> WatchedEngine:
        past = [each.scrapes[name].ranks for each in self._rounds]
        time = pacing_time(
            EngineHistory(name=rank, samples=[ranks[rank] for ranks in past if rank in ranks]) for rank in scrape.ranks
        )
        totals, ranks = self._ledger.engines[name], list(scrape.ranks.values())
        return WatchedEngine(
            name=name,
            fault=scrape.fault,
            restarts=totals.restarts,
            output_tokens=totals.totals.get("output_tokens") if ranks else None,
            running=_sum(ranks, "running"),
            waiting=_sum(ranks, "waiting"),
            kv_usage=mean(column(ranks, "kv_usage")),
            pace_s=ranks[0].pace_s if ranks else None,
            pace_off={reason: time.share(seconds) for reason, seconds in time.off_s.items()} if time else None,
        )


def _sum(ranks: Sequence[EngineSample], gauge: str) -> float | None:
    return sum(values) if (values := column(ranks, gauge)) else None


def _copies(proved: Proved | None, gpus: int, engines: int) -> tuple[float, bool]:
    """How many deployments like the study's are watched, and whether the GPUs are those that they would have."""
    if proved is None or (gpus and gpus == proved.gpus):
        return 1, True
    copies = max(1, engines / proved.replicas)
    return copies, gpus == proved.gpus * copies


def _notes(proved: Proved | None, gpus: int, *, same_gpus: bool) -> list[str]:
    notes = []
    if proved and proved.simulated:
        notes.append("The study was simulated, so no saving is estimated, and drift may be the simulator's error.")
    if proved and gpus and not same_gpus:
        notes.append(f"Energy is not compared: the study metered {proved.gpus} GPUs, and {gpus} are watched.")
    return notes


def _as_meant(finding: Finding, proved: Proved | None, gpus: Sequence[Gpu]) -> Finding:
    """The recipe's own cap is no problem."""
    meant = proved and proved.power_limit_w and all(gpu.power_limit_w == proved.power_limit_w for gpu in gpus)
    return replace(finding, severity="note") if meant and finding.code == "power-capped" else finding
