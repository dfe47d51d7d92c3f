"""What a user should know about how a trace was read."""

from collections.abc import Iterator

import numpy as np

from perwatt.records.load import RequestClass
from perwatt.records.note import Note
from perwatt.records.units import format_seconds
from perwatt.workload.trace import Trace, read_trace
from perwatt.workload.trace_times import LONG_GAP_S

NOTABLE_LOST_HITS = 0.05  # of all prompt tokens


def trace_notes(request_class: RequestClass) -> list[Note]:
    if not (path := request_class.trace):
        return []
    trace = read_trace(path)
    # A closed loop takes only the lengths from its trace.
    return [*_on_rows(trace, path), *(() if request_class.concurrency else _on_times(trace, path))]


def _on_rows(trace: Trace, path: str) -> Iterator[Note]:
    if trace.skipped:
        text = f"{path}: {_rows(trace.skipped)} left out: failed, cached, no chat, warm-up or of length 0."
        yield Note("trace-rows-skipped", "detail", text)
    if trace.strays:
        text = f"{path}: {_rows(trace.strays)} left out, across a gap of {_hours(trace.stray_gap_s)} from the rest."
        yield Note("trace-stray-rows", "warning", text)
    if trace.estimated:
        yield Note(
            "trace-estimated",
            "warning",
            f"{path}: the lengths in {trace.estimated / len(trace):.0%} of the rows ({trace.estimated:,}) are "
            "estimates, since their replies had no usage. Clients get it with stream_options.include_usage.",
        )
    if hits := trace.cache_hits:
        logged, replayed = (tokens / trace.prompt_tokens.sum() for tokens in (hits.logged_tokens, hits.replayed_tokens))
        if logged - replayed > NOTABLE_LOST_HITS:
            yield Note(
                "trace-hits-lost",
                "warning",
                f"{path}: {logged:.0%} of its prompt tokens were cached, but the replay repeats only {replayed:.0%}. "
                "The other hits are lost, since no earlier row could have cached them.",
            )


def _on_times(trace: Trace, path: str) -> Iterator[Note]:
    if trace.assumed_unit:
        yield Note(
            "trace-unit-assumed",
            "detail",
            f"{path} has Mooncake's columns, and its times were read as {trace.assumed_unit}. "
            "To choose the unit, name the column timestamp_s or timestamp_ms.",
        )
    if not trace.span_s:
        return
    gaps_s = np.diff(trace.times_s)
    if not gaps_s.all() and not (gaps_s % 60).any():  # A spreadsheet drops the seconds, unless it is told otherwise.
        text = f"{path}: its times are whole minutes, so each minute's requests go at once. Export seconds too."
        yield Note("trace-whole-minutes", "warning", text)
    longest_s, began_s = gaps_s.max(), trace.times_s[gaps_s.argmax()] - trace.times_s[0]
    if longest_s > max(LONG_GAP_S, trace.span_s / 10, 100 * float(np.median(gaps_s))):
        yield Note(
            "trace-gap",
            "warning",
            f"{path} has a gap of {_hours(longest_s)} with no request, {format_seconds(round(began_s))} after its "
            f"start. That is {longest_s / trace.span_s:.0%} of the trace, and counts as idle time. If the log was "
            "only paused, keep one side of the gap.",
        )


def _rows(count: int) -> str:
    return "1 row is" if count == 1 else f"{count:,} rows are"


def _hours(seconds: float) -> str:
    return f"{seconds / 3600:.1f} hours" if seconds < 2 * 86400 else f"{seconds / 86400:,.1f} days"
