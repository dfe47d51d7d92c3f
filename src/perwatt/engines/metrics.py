"""One scrape of any engine's /metrics, as samples."""

from collections import defaultdict
from typing import Any

from perwatt.engines.known import ENGINES
from perwatt.engines.sglang import ENDED_TOKENS, LIVE_TOKENS, VERIFIED_STEPS
from perwatt.net.prometheus import pattern_of, series_in
from perwatt.pace.metrics import ENABLED_METRIC, OFF_METRIC, PACE_METRIC, PAUSED_METRIC, STEPPING_METRIC
from perwatt.records.engine import EngineSample

_OF_ALL_RANKS = {"process_cpu_seconds_total": "frontend_cpu_s"}
_PACING = {
    PACE_METRIC: "pace_s",
    ENABLED_METRIC: "pace_obstacle",
    PAUSED_METRIC: "pace_paused_s",
    STEPPING_METRIC: "pace_stepping_s",
    OFF_METRIC: "pace_off_s",
}
_FIELDS = {series: field for spec in ENGINES.values() for series, field in spec.metrics.items()}
_WANTED = pattern_of([*_FIELDS, *_OF_ALL_RANKS, *_PACING])


def parse_metrics(text: str, t_s: float) -> dict[str, EngineSample]:
    """A sample for each data-parallel rank, by its label. Empty where the scrape has no engine's series."""
    shared: dict[str, Any] = {}
    pacing: defaultdict[str | None, dict[str, Any]] = defaultdict(dict)  # None for a series that names no rank
    found: defaultdict[tuple[str, str], list[tuple[dict[str, str], float]]] = defaultdict(list)
    for name, labels, value in series_in(text, _WANTED):
        if name in _OF_ALL_RANKS:
            shared[_OF_ALL_RANKS[name]] = value
        elif name in _PACING:
            _add_pacing(pacing[labels.get("engine")], name, labels.get("reason"), value)
        elif name != LIVE_TOKENS or labels.get("mode") == "decode":
            found[_rank(labels), name].append((labels, value))
    has_live_tokens = any(name == LIVE_TOKENS for _, name in found)
    ranks: defaultdict[str, dict[str, Any]] = defaultdict(dict)
    for (rank, name), series in found.items():
        # A scrape can have both the old and the new name of a series, so they are not added up.
        if not (name == ENDED_TOKENS and has_live_tokens):
            ranks[rank][_FIELDS[name]] = _total(_FIELDS[name], series)
    for rank, fields in ranks.items():
        if (rank, VERIFIED_STEPS) in found and (steps := fields.pop("accepted_tokens")) and has_live_tokens:
            fields["accepted_tokens"] = max(0, fields.get("output_tokens", 0) - steps)
    for fields in ranks.values() if has_live_tokens else ():  # A first token comes from the prefill, not a decode.
        fields["output_tokens"] = fields.get("output_tokens", 0) + fields.get("first_tokens", 0)
        fields["gauges_lag"] = True
    return {
        rank: EngineSample(t_s=t_s, **(shared | pacing[None] | pacing[rank] | fields)) for rank, fields in ranks.items()
    }


def _add_pacing(fields: dict[str, Any], name: str, reason: str | None, value: float) -> None:
    if name == OFF_METRIC:
        fields.setdefault(_PACING[name], {})[reason or "unknown"] = value
    elif name != ENABLED_METRIC:
        fields[_PACING[name]] = value
    elif reason:
        fields[_PACING[name]] = reason


def _rank(labels: dict[str, str]) -> str:
    """One scrape of Ray Serve holds every replica of a node, and each numbers its ranks from 0."""
    rank = labels.get("engine") or labels.get("dp_rank") or "0"
    return f"{replica}/{rank}" if (replica := labels.get("ReplicaId") or labels.get("WorkerId")) else rank


def _total(field: str, series: list[tuple[dict[str, str], float]]) -> float:
    """SGLang repeats a rank's values for each of its GPUs, and reports a queue both in total and by priority."""
    first = min(_gpu(labels) for labels, _ in series)
    series = [(labels, value) for labels, value in series if _gpu(labels) == first]
    totals = [value for labels, value in series if field in ("running", "waiting") and labels.get("priority") == ""]
    return sum(totals or [value for _, value in series])


def _gpu(labels: dict[str, str]) -> tuple[str, str]:
    return labels.get("pp_rank", "").zfill(4), labels.get("tp_rank", "").zfill(4)
