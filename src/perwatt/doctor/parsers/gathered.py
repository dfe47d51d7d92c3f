"""What the files of one machine have said so far."""

from abc import ABC, abstractmethod
from collections import Counter, defaultdict

from perwatt.doctor.evidence import Crash, Evidence, Launch, Offload, Sign
from perwatt.doctor.parsers.host_gpus import HostGpus
from perwatt.records.diagnosis import Benchmark
from perwatt.records.engine import EngineHistory, EngineSample

Counts = list[tuple[float, float]]


class Gathered:
    def __init__(self, machine: str) -> None:
        self.host_gpus = HostGpus(machine)
        self.scraped: defaultdict[tuple[str, str], list[EngineSample]] = defaultdict(list)  # by server and rank
        self.ttft_counts: defaultdict[str, list[Counts]] = defaultdict(list)  # by server
        self.logged: list[EngineHistory] = []
        self.launches: list[Launch] = []
        self.benchmarks: list[Benchmark] = []
        self.other_launches: dict[str, Launch] = {}
        self.crashes: list[Crash] = []
        self.gpu_faults: list[str] = []
        self.offloads: list[Offload] = []
        self.signs: dict[Sign, str] = {}
        self.responses: Counter[int] = Counter()
        self.error_lines = 0
        self.broken: str | None = None  # why the present file, whose format is known, could not be read
        self.signs_of_life = 0  # lines of statistics that show work
        self.metrics_hidden = False
        self.whole: list[Evidence] = []  # saved evidence and perwatt's results, each a machine of its own

    @property
    def size(self) -> int:
        """It grows whenever something is learnt."""
        others = len(self.logged) + len(self.launches) + len(self.benchmarks) + len(self.whole)
        others += (
            len(self.other_launches)
            + len(self.crashes)
            + len(self.gpu_faults)
            + len(self.offloads)
            + len(self.signs)
            + self.responses.total()
            + self.error_lines
        )
        return self.host_gpus.readings + sum(map(len, self.scraped.values())) + others

    def add_log(self, rank: str, samples: list[EngineSample]) -> None:
        """Logs that overlap in time are of different replicas. Others are pieces of one log."""
        for known in self.logged:
            apart = samples[0].t_s > known.samples[-1].t_s or samples[-1].t_s < known.samples[0].t_s
            if known.name == rank and (apart or not samples[0].t_s):
                known.samples.extend(samples)
                known.samples.sort(key=lambda sample: sample.t_s)
                return
        taken = any(known.name == rank for known in self.logged)
        self.logged.append(EngineHistory(name=f"{rank} ({len(self.logged) + 1})" if taken else rank, samples=samples))

    def evidence(self) -> Evidence:
        servers = list(dict.fromkeys(server for server, _ in self.scraped))
        scraped = [
            EngineHistory(
                name=rank if len(servers) == 1 else f"{servers.index(server)}.{rank}",
                samples=sorted(samples, key=lambda sample: (sample.t_s, sample.output_tokens or 0)),
            )
            for (server, rank), samples in self.scraped.items()
        ]
        benchmark = self.benchmarks[-1] if self.benchmarks else None
        return Evidence(
            machine=self.host_gpus.host,
            gpus=self.host_gpus.histories(),
            # A log and a scrape show the same requests, so they must not be added up.
            engines=max(scraped, self.logged, key=lambda engines: sum(len(engine.samples) for engine in engines)),
            launch=self._launch(),
            other_launches=self.other_launches,
            crashes=self.crashes,
            gpu_faults=list(dict.fromkeys(self.gpu_faults)),
            offloads=self.offloads,
            signs=self.signs,
            responses=dict(self.responses),
            error_lines=self.error_lines,
            metrics_hidden=self.metrics_hidden,
            ttft_counts=max(
                map(recent_counts, self.ttft_counts.values()), key=lambda counts: counts[-1][1], default=[]
            ),
            benchmark=benchmark,
            in_flight=_kept_open(benchmark),
        )

    def _launch(self) -> Launch:
        launch = Launch()
        for other in sorted(self.launches, key=lambda launch: launch.started, reverse=True):
            launch = launch.updated(other)
        return launch


class Reader(ABC):
    """One format. It is offered a file line by line, and adds what it learns to what has been gathered."""

    kind: str

    def __init__(self, gathered: Gathered) -> None:
        self.gathered, self.gpus = gathered, gathered.host_gpus

    @abstractmethod
    def take(self, line: str) -> bool:
        """Whether the line was this reader's. One that is not may still be a date or a heading that it needs."""

    def close(self) -> None:  # noqa: B027
        """The file has ended."""


def recent_counts(scrapes: list[Counts]) -> Counts:
    """What a histogram gained between its first and last scrape, or all of it where it gained nothing."""
    first, last = (pick(scrapes, key=lambda counts: counts[-1][1]) for pick in (min, max))
    before = dict(first) if first[-1][1] < last[-1][1] else {}
    return [(bound_s, count - before.get(bound_s, 0)) for bound_s, count in last]


def _kept_open(result: Benchmark | None) -> float | None:
    """`--max-concurrency` is only a ceiling, so Little's law says how much of it was used."""
    if result is None or not result.concurrency:
        return None
    if result.e2e_mean_s and result.requests_ok and result.duration_s:
        return min(result.concurrency, result.e2e_mean_s * result.requests_ok / result.duration_s)
    return None if result.rate_per_s else result.concurrency
