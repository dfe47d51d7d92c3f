"""What a result folder proved, in the terms in which a running deployment can be seen."""

from contextlib import suppress
from pathlib import Path
from typing import Any

from msgspec import Struct

from perwatt.deploy.deployment import deployment_of
from perwatt.knobs.families import CLOCK, POWER_LIMIT
from perwatt.knobs.pace import server_pace_s
from perwatt.records.errors import InputError, PerwattError
from perwatt.records.rig_facts import RigFacts
from perwatt.records.settings import Settings
from perwatt.records.summary import Summary
from perwatt.records.sweep_result import SweepResult
from perwatt.records.tune_result import TuneResult
from perwatt.records.watch_status import Rates
from perwatt.results.journal import stored_facts
from perwatt.results.read import Saved, read_folder
from perwatt.workload.levels import OUTPUT_WORK


class Proved(Struct, frozen=True, kw_only=True):
    levels: list[Rates]  # under the recipe, from the lightest load up
    baseline: list[Rates] = []  # none where there is no recipe, and so nothing to save
    idle_w: float | None = None
    gpus: int = 0
    replicas: int = 1
    version: str | None = None
    flags: dict[str, Any] | None = None
    pace_s: float | None = None  # the server's own
    power_limit_w: float | None = None
    clock_mhz: float | None = None
    simulated: bool = False


def work(rates: Rates) -> float:
    """The load as one figure: tokens a second, weighted by what they cost."""
    return (rates.prompt_tokens_per_s or 0) + OUTPUT_WORK * (rates.output_tokens_per_s or 0)


def proved_in(folder: Path) -> Proved:
    saved = read_folder(folder)
    result, summary, settings = saved.result, saved.summary, saved.settings
    if summary is None or not summary.output_tokens:
        raise InputError(f"--against {folder}: its study measured no tokens, so there is nothing to compare with.")
    best, baseline = [summary], []
    if isinstance(result, SweepResult):
        kept_up = [point.summary for point in result.points if not point.shortfall and point.summary.output_tokens]
        best = kept_up or best
    elif isinstance(result, TuneResult):
        best = [level.best for level in result.levels] or best
        if settings and result.baseline.summary:
            baseline = [level.baseline for level in result.levels] or [result.baseline.summary]
    facts = _facts(saved)
    flags, replicas = _deployed(saved, facts, settings)
    return Proved(
        levels=sorted(map(_rates, best), key=work),
        baseline=sorted(map(_rates, baseline), key=work),
        idle_w=summary.energy.idle_power_w if summary.energy else None,
        gpus=len(summary.gpus),
        replicas=replicas,
        version=None if result.simulated else facts.version,
        flags=flags,
        pace_s=server_pace_s(settings),
        power_limit_w=settings.get(POWER_LIMIT),
        clock_mhz=settings.get(CLOCK),
        simulated=result.simulated,
    )


def _facts(saved: Saved) -> RigFacts:
    with suppress(PerwattError):  # Only a tune has a journal.
        return stored_facts(saved.folder)
    return RigFacts(engine=None)


def _deployed(saved: Saved, facts: RigFacts, settings: Settings) -> tuple[dict[str, Any] | None, int]:
    """The flags of one replica, and how many there are."""
    if saved.study and saved.study.engine.command:
        with suppress(PerwattError):  # such as a layout whose GPUs the folder does not list
            replicas = deployment_of(saved.study.engine, facts, settings).replicas
            return replicas[0].flags, len(replicas)
    return None, 1


def _rates(summary: Summary) -> Rates:
    seconds, requests, energy = summary.duration_s, summary.requests.ok + summary.requests.unfinished, summary.energy
    return Rates(
        seconds=seconds,
        power_w=energy.mean_power_w if energy else None,
        prompt_tokens_per_s=(summary.prompt_tokens or 0) / seconds,
        output_tokens_per_s=summary.output_tokens_per_s,
        requests=requests,
        prompt_tokens=summary.prompt_tokens / requests if summary.prompt_tokens and requests else None,
        output_tokens=summary.output_tokens / requests if summary.output_tokens and requests else None,
        ttft_s=summary.ttft_s.mean,
        tpot_s=summary.tpot_s.mean,
        tokens_per_step=summary.tokens_per_step,
    )
