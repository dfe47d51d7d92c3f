"""Requests failed: in our own run, in another tool's benchmark, or by the server's own count."""

import re
from collections import Counter
from collections.abc import Iterator

from perwatt.analysis.latency import measured
from perwatt.analysis.series import MOSTLY
from perwatt.doctor.evidence import Evidence
from perwatt.doctor.rule import Rule
from perwatt.records.finding import Finding, Outcome
from perwatt.records.run import Run
from perwatt.records.summary import Summary

MANY_FAILED = 0.01


def requests_failed(evidence: Evidence) -> Iterator[Outcome]:
    if not evidence.own_load:
        yield from _reported_by_others(evidence)
    elif evidence.run and evidence.summary and (finding := _in_own_run(evidence.run, evidence.summary)):
        yield finding


def _in_own_run(run: Run, summary: Summary) -> Finding | None:
    errors = [request.error or "no cause given" for request in measured(run) if request.status == "failed"]
    if not errors:
        return None
    # Messages that differ only in a length or an id have one cause.
    kinds = [error[:9] + re.sub(r"\w*\d\w*", "", error[9:]) for error in errors]
    causes = [f"{count:,} × {errors[kinds.index(kind)].rstrip('.')}" for kind, count in Counter(kinds).most_common(3)]
    stalled = any(request.error_kind == "stalled" for request in measured(run))
    return Finding(
        code="requests-failed",
        severity="problem",
        evidence=f"{len(errors):,} of {summary.requests.sent:,} requests failed: {'; '.join(causes)}.",
        advice="They add no tokens and no latency to the figures. Look for the cause in the server's log."
        + (" If such waits are normal here, raise `stall`." if stalled else ""),
    )


def _reported_by_others(evidence: Evidence) -> Iterator[Outcome]:
    """From another tool's benchmark result, and from the HTTP statuses in a log or in /metrics."""
    advice = "Look for the cause in the server's log. Figures beside so many failures say little about its speed."
    result = evidence.benchmark
    if result and (result.requests_failed or result.requests_ok == 0 or result.output_tokens == 0):
        failed = result.requests_failed or 0
        text = f"{failed:,.0f} of the benchmark's {failed + (result.requests_ok or 0):,.0f} requests failed."
        text = text if failed else "No request of the benchmark got a token."
        yield Finding(code="requests-failed", severity="problem", evidence=text, advice=advice)
    total = sum(evidence.responses.values())
    by_server = sum(count for status, count in evidence.responses.items() if status >= 500)
    by_client = sum(count for status, count in evidence.responses.items() if 400 <= status < 500)
    # Every server meets some bad requests.
    if by_server or by_client > MOSTLY * total:
        serious = by_server >= MANY_FAILED * total or by_client > MOSTLY * total
        yield Finding(
            code="requests-failed",
            severity="problem" if serious else "note",
            evidence=f"The server failed {by_server:,} (5xx) and refused {by_client:,} (4xx) of {total:,} seen.",
            advice=advice,
        )


RULES = [Rule(requests_failed, ("requests-failed",), "machine")]
