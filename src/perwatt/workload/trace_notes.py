"""What a user should know about how a trace was read."""

import numpy as np

from perwatt.records.units import format_seconds
from perwatt.workload.trace import Trace
from perwatt.workload.trace_times import LONG_GAP_S

NOTABLE_LOST_HITS = 0.05  # of all prompt tokens


def notes_on_rows(trace: Trace, path: str) -> list[str]:
    notes = []
    if trace.skipped:
        notes.append(f"{path}: {_rows(trace.skipped)} left out: failed, cached, no chat, warm-up or of length 0.")
    if trace.strays:
        gap = format_seconds(trace.stray_gap_s)
        notes.append(f"{path}: {_rows(trace.strays)} left out, since a gap of {gap} parts that from all the others.")
    if trace.estimated:
        notes.append(
            f"{path}: the lengths of {trace.estimated / len(trace):.0%} of the rows ({trace.estimated:,}) are "
            "estimates, since their replies had no usage. Clients get it with stream_options.include_usage."
        )
    if hits := trace.cache_hits:
        logged, replayed = (tokens / trace.prompt_tokens.sum() for tokens in (hits.logged_tokens, hits.replayed_tokens))
        if logged - replayed > NOTABLE_LOST_HITS:
            notes.append(
                f"{path}: {logged:.0%} of its prompt tokens were cached, but the replay repeats only {replayed:.0%}. "
                "The other hits are lost, since no earlier row is long enough to have cached them."
            )
    return notes


def notes_on_times(trace: Trace, path: str) -> list[str]:
    """These matter only where the trace decides when requests are sent."""
    notes = []
    if trace.assumed_unit:
        notes.append(
            f"{path} has Mooncake's columns, and its times were read as {trace.assumed_unit}. "
            "To choose the unit, name the column timestamp_s or timestamp_ms."
        )
    if not trace.span_s:
        return notes
    gaps_s = np.diff(trace.times_s)
    if not gaps_s.all() and not (gaps_s % 60).any():  # A spreadsheet drops the seconds, unless it is told otherwise.
        notes.append(f"{path}: its times are whole minutes, so each minute's requests go at once. Export seconds too.")
    longest_s, began_s = gaps_s.max(), trace.times_s[gaps_s.argmax()] - trace.times_s[0]
    if longest_s > max(LONG_GAP_S, trace.span_s / 10, 100 * float(np.median(gaps_s))):
        notes.append(
            f"{path} has a gap of {format_seconds(longest_s)} with no request, {format_seconds(began_s)} after its "
            f"start. That is {longest_s / trace.span_s:.0%} of the trace, and counts as idle time. If the log was "
            "only paused, keep one side of the gap."
        )
    return notes


def _rows(count: int) -> str:
    return "1 row is" if count == 1 else f"{count:,} rows are"
