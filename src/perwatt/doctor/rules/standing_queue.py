"""Requests keep waiting for their turn, and one of the engine's limits is why."""

from collections.abc import Iterator
from itertools import groupby
from statistics import fmean

from perwatt.analysis.engine_state import EngineState, has_queue
from perwatt.analysis.series import FEWEST_READINGS, MOSTLY, NEARLY_ALL, column, span_s
from perwatt.doctor.commands import WATCH
from perwatt.doctor.evidence import Evidence
from perwatt.doctor.rule import Rule
from perwatt.doctor.rules.kv_pressure import cache_is_full
from perwatt.records.engine import EngineSample
from perwatt.records.finding import Finding, Outcome, RuledOut

STANDS_S = 60  # a queue that lasts this long is no burst, whatever the rest of a long log shows
GROWS_S = 20  # enough for one that is still growing where the readings end
SHORT, LONG = 2, 8  # requests


def standing_queue(evidence: Evidence) -> Iterator[Outcome]:
    if evidence.own_load or not (evidence.engine and column(evidence.engine.busy, "waiting")):
        return  # A load that was chosen may queue on purpose, and a run has its own check.
    queues = [_queued(EngineState(replica.samples)) for replica in evidence.engines]
    queued = max(queues, key=lambda samples: sum(column(samples, "waiting")))
    if not queued:
        yield RuledOut(code="standing-queue", evidence=f"No queue stood: {evidence.engine.load_text()}.")
        return
    waiting, running = (fmean(column(queued, gauge) or [0]) for gauge in ("waiting", "running"))
    repeated = len(queued) >= FEWEST_READINGS
    # One reading may have caught a burst, unless the queue is long.
    long = waiting >= SHORT * max(1, running) or waiting >= max(LONG, running / 2)
    serious = long or (repeated and waiting >= min(SHORT, running))
    limit, advice = _limit(queued, evidence)
    seen = f"In {len(queued):,} readings" if len(queued) > 1 else "In the one reading"
    yield Finding(
        code="standing-queue",
        severity="problem" if serious else "note",
        confidence="likely" if repeated else "possible",
        evidence=f"{seen} the engine had {EngineState(queued).load_text()}. {limit}",
        advice=advice if repeated else f"{advice} `{WATCH}` shows whether the queue lasts.",
    )


def _queued(replica: EngineState) -> list[EngineSample]:
    if replica.is_queueing:
        return list(filter(has_queue, replica.samples))
    stretches = (list(samples) for queue, samples in groupby(replica.samples, has_queue) if queue)
    return [sample for stretch in stretches if _stands(stretch, replica.samples[-1]) for sample in stretch]


def _stands(stretch: list[EngineSample], latest: EngineSample) -> bool:
    waiting = column(stretch, "waiting")
    growing = stretch[-1] is latest and waiting[-1] >= max(LONG, *waiting)
    lasted_s = span_s(column(stretch, "t_s")) or 0
    return len(stretch) >= FEWEST_READINGS and lasted_s >= (GROWS_S if growing else STANDS_S)


def _limit(queued: list[EngineSample], evidence: Evidence) -> tuple[str, str]:
    """The limit that binds, and what to do."""
    launch, running = evidence.launch, column(queued, "running")
    flag, most = launch.slots_flag, max(running, default=0)
    if (held := evidence.signs.get("mamba-cache")) and most >= NEARLY_ALL * int(held):
        return (
            f"The Mamba state cache is the limit: it holds {held} requests, whatever `--{flag}` says.",
            "Raise `--max-mamba-cache-size`, or give that cache more of the memory with `--mamba-full-memory-ratio`.",
        )
    if sum(map(cache_is_full, queued)) >= MOSTLY * len(queued):
        return (
            "The KV cache is the limit: it has no room for one more request like those that run.",
            "Make room with a larger memory share, an 8-bit cache or more GPUs.",
        )
    if not most:
        return "None is admitted.", "Look for a prompt that is too long for the cache, or for a worker that has hung."
    steady = running.count(most) >= MOSTLY * len(running)
    if fmean(running) >= NEARLY_ALL * launch.slots if launch.slots else steady:
        wanted = max(2 * most, most + fmean(column(queued, "waiting")))
        unsure = "" if launch.slots or len(queued) >= FEWEST_READINGS else ", unless long prompts fill each step"
        return (
            f"No more than {most:,.0f} run at once, so `--{flag}` is the limit{unsure}.",
            f"Raise it: `--{flag} {wanted:.0f}`. If the GPUs are already full, add a replica.",
        )
    return (
        "Neither slots nor cache are full, so the limit is how fast prompts are read.",
        "Add a replica, or let more of each prompt be cached. `perwatt tune` tries a larger step for prompts.",
    )


RULES = [Rule(standing_queue, ("standing-queue",), "server")]
