"""The load for the goal `throughput`: an open loop's throughput is just its arrival rate."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from msgspec.structs import replace

from perwatt.engines.known import spec_of
from perwatt.knobs.families import short_name
from perwatt.records.load import Load
from perwatt.records.note import Note
from perwatt.records.rig_facts import RigFacts

_SLOT_FLAGS = ("max-num-seqs", "max-running-requests", "parallel", "np")
_COPY_FLAGS = ("data-parallel-size", "dp-size")
QUEUED_SHARE = 0.25  # A short queue fills each slot as soon as it is free.


def saturating(load: Load, facts: RigFacts, knobs: Mapping[str, Sequence[Any]]) -> tuple[Load, Note | None]:
    """The same lengths in a closed loop that fills the widest setting to be tried, and a note that says so."""
    open_loops = [name for name, kind in load.classes.items() if not kind.concurrency]
    if not open_loops:
        return load, None
    baseline = _widest(_SLOT_FLAGS, facts, {}) or spec_of(facts.engine).usual_slots
    streams = max(baseline, _widest(_SLOT_FLAGS, facts, knobs))
    streams *= max(_widest(_COPY_FLAGS, facts, knobs), 1) * max(
        [facts.replicas, *_whole(knobs.get("layout.replicas", ()))]
    )
    streams += math.ceil(streams * QUEUED_SHARE)
    rates = {name: rate if isinstance(rate := load.classes[name].rate, float | int) else 1.0 for name in open_loops}
    shares = {name: max(1, round(streams * rate / sum(rates.values()))) for name, rate in rates.items()}
    closed = {name: replace(load.classes[name], rate=None, concurrency=share) for name, share in shares.items()}
    note = Note(
        "closed-loop",
        "advice",
        "An open loop's throughput is just its arrival rate, so the same lengths are sent in a closed loop of "
        f"{sum(shares.values())} streams that saturates the server. Give a concurrency to choose the number.",
    )
    return replace(load, classes=load.classes | closed), note


def _widest(flags: Sequence[str], facts: RigFacts, knobs: Mapping[str, Sequence[Any]]) -> int:
    values = [facts.flags.get(flag) for flag in flags]
    values += [v for knob, given in knobs.items() if short_name(knob).replace("_", "-") in flags for v in given]
    return max(_whole(values), default=0)


def _whole(values: Sequence[Any]) -> list[int]:
    return [int(value) for value in values if str(value).isdecimal()]
