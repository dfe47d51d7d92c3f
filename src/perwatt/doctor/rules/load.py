"""The load was not what the study asked for: the client fell behind, or the server could not keep up."""

import numpy as np

from perwatt.analysis.backlog import growing_backlog
from perwatt.analysis.latency import measured
from perwatt.doctor.rule import run_rule
from perwatt.records.finding import Finding
from perwatt.records.run import Run
from perwatt.records.summary import Summary
from perwatt.records.units import format_seconds

BUSY_CORE = 0.85
NOTABLE_DELAY_S = 0.02


def client_bound(run: Run, summary: Summary) -> Finding | None:
    requests, advice = measured(run), "Add --processes, or send the load from a machine with cores to spare."
    late_s = float(np.percentile([request.sent_s - request.scheduled_s for request in requests] or [0], 95))
    notable_s = max(NOTABLE_DELAY_S, 0.1 * (summary.ttft_s.p50 or 0))
    if refused := [r.error for r in requests if r.error_kind == "client-limit"]:
        evidence = f"{len(refused):,} requests were never sent: {refused[0]}."
        advice = "Raise the hard limit (`ulimit -Hn`), add --processes, or keep fewer requests in flight."
    elif (run.client_cpu_share or 0) > BUSY_CORE and summary.duration_s > 0.5:
        evidence = f"A client process was busy for {run.client_cpu_share:.0%} of the window, so it set the pace."
    elif late_s > notable_s:
        evidence = f"One request in twenty was sent {format_seconds(late_s)} or more late, which its latency includes."
    elif run.client_lag_s and run.client_lag_s > notable_s:
        evidence = f"The client read its streams up to {format_seconds(run.client_lag_s)} late (p95)."
    else:
        return None
    return Finding(code="client-bound", severity="problem", evidence=evidence, advice=advice)


def overloaded(run: Run, summary: Summary) -> Finding | None:
    backlog = growing_backlog(run)
    if backlog is None:
        return None
    return Finding(
        code="overloaded",
        severity="problem",
        evidence=f"At {backlog.arrivals_per_s:.3g} requests a second, those waiting for a first token grew from "
        f"{backlog.early:.0f} to {backlog.late:.0f}. The latencies would go on growing with the length of the run.",
        advice="Lower the rate, or let `perwatt bench --rate auto` find the highest that meets an SLO.",
    )


RULES = [run_rule(client_bound, "client-bound"), run_rule(overloaded, "overloaded")]
