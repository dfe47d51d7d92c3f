"""Each request of a run as a row of CSV."""

import csv
import io
from collections.abc import Sequence

from perwatt.analysis.latency import latency_s, measured
from perwatt.analysis.summary import METRICS
from perwatt.host.secrets import redact
from perwatt.records.run import Run

_TIMES = ("scheduled_s", "sent_s", "first_token_s", "last_token_s", "ended_s")
_COUNTS = ("prompt_tokens", "cached_tokens", "output_tokens", "first_chunk_tokens", "window_tokens")


def requests_csv(runs: Sequence[Run]) -> str:
    """Times are from the start of the run's window, so warm-up's are negative."""
    out = io.StringIO()
    writer = csv.writer(out, lineterminator="\n")
    latencies = [f"{metric}_s" for metric in METRICS]
    writer.writerow(
        ["run", "class", "status", "measured", *_TIMES, *latencies, *_COUNTS, "token_source", "error", "simulated"]
    )
    for number, run in enumerate(runs, 1):
        counted = set(map(id, measured(run)))
        for request in run.requests:
            times = [None if (t := getattr(request, name)) is None else t - run.window_start_s for name in _TIMES]
            values = [*times, *(latency_s(request, m) for m in METRICS), *(getattr(request, n) for n in _COUNTS)]
            writer.writerow(
                [
                    *(number, _as_text(request.class_name), request.status, str(id(request) in counted).lower()),
                    *("" if value is None else f"{value:.6f}".rstrip("0").rstrip(".") for value in values),
                    *(request.token_source, _as_text(redact(request.error or "")), str(run.simulated).lower()),
                ]
            )
    return out.getvalue()


def _as_text(text: str) -> str:
    """A spreadsheet would run a cell that begins like a formula."""
    return f"'{text}" if text.lstrip()[:1] in ("=", "+", "-", "@") else text
