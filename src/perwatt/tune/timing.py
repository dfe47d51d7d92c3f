"""How long a study's runs are: long enough for the baseline to settle, and for the slowest pace that may be tried."""

import math
from typing import Any

import numpy as np

from perwatt.analysis.settling import LONGEST_CHOSEN_S, long_reply, rounded_up
from perwatt.knobs.families import is_pace
from perwatt.knobs.pace import pace_s
from perwatt.knobs.values import AUTO
from perwatt.records.load import DEFAULT_DURATION_S, Load, RequestClass, Timing
from perwatt.records.metric import Metric
from perwatt.records.study import Study
from perwatt.tune.catalogue.pacing import READING_PACE_S
from perwatt.tune.paces import SLOWEST_S, UNLIMITED_S
from perwatt.workload.lengths import conversations
from perwatt.workload.levels import long_traces
from perwatt.workload.scale import steady

SAMPLED_REPLIES = 1000
PACED_REPLIES_A_WINDOW = 2  # Fewer than for a measured reply, since no trial is slower than this one.


def is_counted(study: Study) -> bool:
    return bool(study.requests) or any(request_class.requests for request_class in study.workload.values())


def paced_timing(study: Study, load: Load) -> Timing:
    """Paced replies take longer to build up to their steady number. Before that, pacing would seem to save more."""
    duration_s = load.duration_s or DEFAULT_DURATION_S
    if not (study.duration_s or is_counted(study)):
        duration_s = max(duration_s, paced_duration_s(study))
    if study.warmup_s is not None:
        return Timing(study.warmup_s, duration_s)
    return Timing(max(load.warmup_s, min(_paced_reply_s(study), duration_s)), duration_s)


def paced_duration_s(study: Study) -> float:
    return min(rounded_up(PACED_REPLIES_A_WINDOW * _paced_reply_s(study)), LONGEST_CHOSEN_S)


def paced_load(study: Study, load: Load) -> Load:
    """Make a short trace repeat. Played once, it ends with its slowest reply, and pacing seems to cost throughput."""
    waits = all(any(Metric.parse(name).quantity == "e2e" for name in each.slo) for each in load.classes.values())
    return steady(load) if waits and not long_traces(load) and not is_counted(study) else load


def _paced_reply_s(study: Study) -> float:
    named = [
        {knob: value} for knob, values in study.knobs.items() if is_pace(knob) for value in values if value != AUTO
    ]
    return max(math.ceil(_class_reply_s(name, each, named, study.seed)) for name, each in study.workload.items())


def _class_reply_s(name: str, request_class: RequestClass, named: list[dict[str, Any]], seed: int) -> float:
    """A long reply at the slowest pace that is named, or else that the SLOs allow or that may be offered."""
    drawn = conversations(name, request_class, seed)
    tokens = long_reply(np.array([next(drawn)[0].output_tokens for _ in range(SAMPLED_REPLIES)], dtype=np.float64))
    if named:
        return tokens * max(pace_s(settings, name) for settings in named)
    slo = request_class.slo
    allowed_s = min(SLOWEST_S, slo["tpot_p95"] or UNLIMITED_S) if "tpot_p95" in slo else 0.0
    return max(min(tokens * allowed_s, slo.get("e2e_p95") or math.inf), tokens * READING_PACE_S)
