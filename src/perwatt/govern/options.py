"""What the user asked of the governor, checked, and what a study adds to it."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from msgspec import Struct
from msgspec.structs import replace

from perwatt.govern.limits import Limits, limits_of
from perwatt.govern.plan import Plan
from perwatt.govern.policy import OWN, Clocks, Policy, Setting
from perwatt.govern.reference import Studied
from perwatt.records.errors import InputError
from perwatt.records.load import LatencyFigure
from perwatt.records.settings import Settings
from perwatt.records.study import Target
from perwatt.records.watch_status import Rates
from perwatt.results.read import read_folder
from perwatt.watch.proved import proved_in

SHORTEST_BLOCK_S = 3.0
SHORTEST_PERIOD_S, LONGEST_PERIOD_S = 0.1, 10.0
FEW_REPLICAS = 2  # With more, rounds are sparser, so that reading their metrics stays under 1% of a core.
DEFAULT_TOLERANCE = 0.1

SloOfClass = Mapping[LatencyFigure, float | None]


class Options(Struct, frozen=True, kw_only=True):
    """Those that a live run and a simulated one share."""

    out: Path
    holdout: float
    block_s: float = 600.0
    duration_s: float | None = None
    period_s: float | None = None
    tolerance: float | None = None
    gpu_control: bool = False
    against: Path | None = None
    price_per_kwh: float | None = None
    seed: int | None = None

    def __post_init__(self) -> None:
        if self.holdout > 0.5:
            raise InputError("--holdout can be at most 50%, where one block of each pair is governed.")
        if self.block_s < SHORTEST_BLOCK_S:
            raise InputError(f"--block must be at least {SHORTEST_BLOCK_S:g}s, and many times as long as a reply.")
        if self.duration_s == 0:
            raise InputError("--duration must be more than 0. Leave it out to run without end.")
        longest_s = min(LONGEST_PERIOD_S, self.block_s / 10)
        if self.period_s is not None and not SHORTEST_PERIOD_S <= self.period_s <= longest_s:
            raise InputError(f"--period must be from {SHORTEST_PERIOD_S:g}s to {longest_s:g}s.")

    def period_for(self, replicas: int) -> float:
        return self.period_s or min(2.0 if replicas <= FEW_REPLICAS else 5.0, self.block_s / 10)


class Setup(Struct, frozen=True, kw_only=True):
    """What each replica's policy starts from."""

    limits: Limits
    start: Setting = OWN
    recipe: Settings = {}
    engine: Target | None = None  # the study's
    baseline: list[Rates] = []  # the study's, for one replica. Where it is empty, the holdout is the reference.
    notes: list[str] = []

    def policy(self, plan: Plan, clocks: Clocks | None) -> Policy:
        return Policy(self.limits, clocks, plan.window_s, self.start, Studied(self.baseline) if self.baseline else None)


def setup_of(options: Options, slos: Sequence[SloOfClass], *, simulated: bool) -> Setup:
    """`slos` has one entry for each class. Where none names a limit, those of the study in `--against` hold."""
    tolerance, start, baseline, notes = options.tolerance, OWN, [], []
    recipe: Settings = {}
    engine = None
    if options.against:
        saved, proved = read_folder(options.against), proved_in(options.against)
        recipe = saved.settings
        start = Setting(proved.pace_s or None, round(proved.clock_mhz) if proved.clock_mhz else None)
        if saved.study:
            engine = saved.study.engine
            slos = slos if any(slos) else [each.slo for each in saved.study.workload.values()]
            tolerance = saved.study.tolerance if tolerance is None else tolerance
        if proved.simulated == simulated:
            baseline = [_for_one_of(proved.replicas, level) for level in proved.baseline or proved.levels]
        else:
            notes.append("Only one of the study and this run is simulated, so the study's latencies are not used.")
    limits = limits_of(slos, DEFAULT_TOLERANCE if tolerance is None else tolerance)
    if limits.flat and not (options.holdout or baseline):
        if not limits.slos:
            raise InputError(
                "With --holdout 0 nothing shows the server's own latency. Give limits with --slo, or a study that"
                " was measured on this server with --against."
            )
        unnamed = " and ".join(f"{figure}_p95" for figure in limits.flat)
        notes.append(f"With no holdout only the SLOs are held, and nothing keeps {unnamed} flat.")
        limits = replace(limits, flat=())
    elif limits.slos and (decoding := [f"{figure}_p95" for figure in limits.flat if figure != "ttft"]):
        notes.append(f"--slo does not name {decoding[0]}, so it stays flat. To free it, add {decoding[0]}=none.")
    return Setup(limits=limits, start=start, recipe=recipe, engine=engine, baseline=baseline, notes=notes)


def _for_one_of(replicas: int, rates: Rates) -> Rates:
    return replace(
        rates,
        prompt_tokens_per_s=(rates.prompt_tokens_per_s or 0) / replicas,
        output_tokens_per_s=(rates.output_tokens_per_s or 0) / replicas,
    )
