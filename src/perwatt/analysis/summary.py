"""From runs to their metrics."""

from collections.abc import Mapping, Sequence
from typing import Any, get_args

import numpy as np
from msgspec.structs import asdict

from perwatt.analysis.cache import cached_share
from perwatt.analysis.energy import pool_energy, pool_gpus
from perwatt.analysis.latency import Samples, latencies, latency_s, measured
from perwatt.analysis.speculation import tokens_per_step
from perwatt.records.load import LatencyFigure
from perwatt.records.metric import Metric
from perwatt.records.run import RequestRecord, Run, TokenSource
from perwatt.records.summary import ClassSummary, RequestCounts, SloResult, Spread, Summary

METRICS = ("ttft", "tpot", "e2e")
_SOURCES: tuple[TokenSource, ...] = get_args(TokenSource)  # best first


def summarize(run: Run) -> Summary:
    return pool([run])


def pool(runs: Sequence[Run]) -> Summary:
    """Several runs as if they were one: percentiles are of all their requests, never a mean of percentiles."""
    names = dict.fromkeys(name for run in runs for name in run.load.classes)
    classes = {name: _metrics(runs, name) for name in names}
    whole = asdict(_metrics(runs, None))
    goodputs = [metrics.goodput_per_s for metrics in classes.values() if metrics.goodput_per_s is not None]
    whole["goodput_per_s"] = sum(goodputs) if goodputs else None
    totals = [window_totals(run) for run in runs]
    energy = pool_energy(runs, sum(t[0] for t in totals), whole["prompt_tokens"], sum(t[2] for t in totals))
    return Summary(**whole, classes=classes, energy=energy, gpus=pool_gpus(runs), tokens_per_step=tokens_per_step(runs))


def spread_of(samples: Samples) -> Spread:
    if not samples.size:
        return Spread()
    p50, p95, p99 = map(float, np.percentile(samples, [50, 95, 99]))
    return Spread(mean=float(samples.mean()), p50=p50, p95=p95, p99=p99, max=float(samples.max()))


def window_totals(run: Run, class_name: str | None = None) -> tuple[float, int | None, int]:
    """The output tokens, prompt tokens and finished requests that fell inside the window. Failures add nothing."""
    start, end = run.window_start_s, run.window_end_s
    served = [r for r in run.requests if r.status != "failed" and class_name in (None, r.class_name)]
    # A prompt has been read by the time of its first token.
    prompts = [r.prompt_tokens for r in served if _inside(r, r.first_token_s, start, end)]
    return (
        sum(r.window_tokens for r in served),
        sum(filter(None, prompts)) if prompts and None not in prompts else None,
        len(_finished_inside(run, class_name)),
    )


def _finished_inside(run: Run, class_name: str | None) -> list[RequestRecord]:
    ok = (r for r in run.requests if r.status == "ok" and class_name in (None, r.class_name))
    return [r for r in ok if _inside(r, r.last_token_s, run.window_start_s, run.window_end_s)]


def _inside(request: RequestRecord, time_s: float | None, start_s: float, end_s: float) -> bool:
    return time_s is not None and time_s <= end_s and (request.measured or time_s > start_s)


def _metrics(runs: Sequence[Run], name: str | None) -> ClassSummary:
    by_run = [measured(run, name) for run in runs]
    requests = [request for some in by_run for request in some]
    totals = [window_totals(run, name) for run in runs]
    output_tokens = sum(output for output, _, _ in totals)
    prompts = [prompt for output, prompt, _ in totals if output or prompt]
    duration_s = sum(run.window_end_s - run.window_start_s for run in runs)
    statuses = [request.status for request in requests]
    spreads: dict[str, Any] = {
        f"{metric}_s": spread_of(np.concatenate([latencies(some, metric) for some in by_run])) for metric in METRICS
    }
    slo = next((run.load.classes[name].limits for run in runs if name and name in run.load.classes), {})
    finished = [request for run in runs for request in _finished_inside(run, name)] if slo else []

    def goodput(limits: Mapping[LatencyFigure, float]) -> float | None:
        return sum(_within(request, limits) for request in finished) / duration_s if duration_s > 0 else None

    return ClassSummary(
        requests=RequestCounts(sent=len(requests), **{s: statuses.count(s) for s in ("ok", "failed", "unfinished")}),
        prompt_tokens=sum(filter(None, prompts)) if prompts and None not in prompts else None,
        output_tokens=round(output_tokens),
        token_source=_token_source(requests),
        duration_s=duration_s,
        output_tokens_per_s=output_tokens / duration_s if duration_s > 0 and output_tokens else None,
        goodput_per_s=goodput(slo) if slo else None,
        cached_prompt_share=cached_share(runs, name),
        slo={key: _judge(requests, key, limit_s, spreads, goodput({key: limit_s})) for key, limit_s in slo.items()},
        itl_s=_gap_spread(runs, name),
        **spreads,
    )


def _gap_spread(runs: Sequence[Run], name: str | None) -> Spread:
    counted = [pair for run in runs for each, pairs in run.chunk_gaps.items() if name in (None, each) for pair in pairs]
    if not counted:
        return Spread()
    gaps_s, counts = np.array(sorted(counted)).T
    p50, p95, p99 = map(float, gaps_s[np.searchsorted(counts.cumsum(), counts.sum() * np.array([0.5, 0.95, 0.99]))])
    return Spread(mean=float(np.average(gaps_s, weights=counts)), p50=p50, p95=p95, p99=p99, max=float(gaps_s[-1]))


def _token_source(requests: list[RequestRecord]) -> TokenSource:
    """The least exact source in use. Unfinished streams get no usage, so they count only if none finished."""
    telling = [r for r in requests if r.status == "ok"] or [r for r in requests if r.status != "failed"]
    return max((r.token_source for r in telling if r.output_tokens), key=_SOURCES.index, default="usage")


def _within(request: RequestRecord, slo: Mapping[LatencyFigure, float]) -> bool:
    """Where one latency has limits at several percentiles, a single request is held to the loosest."""
    limits = {Metric.parse(name).quantity: limit_s for name, limit_s in sorted(slo.items(), key=lambda item: item[1])}
    return all((latency_s(request, m) or 0) <= limit for m, limit in limits.items())


def _judge(
    requests: list[RequestRecord],
    name: LatencyFigure,
    limit_s: float,
    spreads: dict[str, Spread],
    goodput_per_s: float | None,
) -> SloResult:
    metric = Metric.parse(name)
    value_s: float | None = getattr(spreads[f"{metric.quantity}_s"], metric.statistic)
    samples = latencies(requests, metric.quantity)
    judged = samples.size + sum(request.status == "failed" for request in requests)
    return SloResult(
        limit_s=limit_s,
        value_s=value_s,
        met=None if value_s is None else value_s <= limit_s,
        share_within=int((samples <= limit_s).sum()) / judged if judged else None,
        goodput_per_s=goodput_per_s,
    )
