"""What a trace's times mean: their unit, whether they are arrivals at all, and which lie far from the rest."""

import numpy as np

from perwatt.inputs.columns import BadCell, Values
from perwatt.inputs.files import plain_name
from perwatt.inputs.numbers import number
from perwatt.inputs.times import UNIX_TIMES_S
from perwatt.records.errors import InputError
from perwatt.records.units import format_seconds
from perwatt.workload.trace_rows import TraceRows

LONG_GAP_S = 3600.0
_MOONCAKE_NAMES = ["timestamp", "inputlength", "outputlength"]


def arrival_times(rows: TraceRows) -> tuple[Values, str | None]:
    """Seconds, in the file's order. Also the name of their unit, if only Mooncake's column names suggested it."""
    layout, assumed_unit = rows.layout, None
    with rows.located("time"):
        times = rows.times.values()
        if layout.date_column and (steps := np.diff(times)).min(initial=0) < 0 < steps.max(initial=0):
            raise InputError(
                f'{rows.path}: "{layout.names["time"]}" is in no order, so it may be how long each request took, and '
                f'"{layout.date_column}" holds dates. Name the column with the whole time of arrival "timestamp".'
            )
        if rows.times.lacks_unit:
            unit_s = layout.unit_s or _unix_unit_s(times)
            names = [plain_name(layout.names[field]) for field in ("time", "prompt", "output")]
            if not unit_s and names == _MOONCAKE_NAMES:
                unit_s = _mooncake_unit_s(times)
                assumed_unit = "seconds" if unit_s == 1 else "milliseconds"
            elif not unit_s and _are_day_counts(times):
                raise BadCell(0, "looks like a spreadsheet's count of days. Format it as a date, or name it time_s")
            times *= unit_s or 1.0
    return times, assumed_unit


def _are_day_counts(times: Values) -> bool:
    """Spreadsheets count days from 1900. This is up to a month of them, between 2009 and 2064."""
    return bool(times.min() > 40_000 and times.max() < min(times.min() + 30, 60_000) and (times % 1).any())


def _unix_unit_s(times: Values) -> float | None:
    typical = np.median(times)  # A row whose time was never set has 0.
    return next((unit for unit in (1.0, 1e-3, 1e-6, 1e-9) if UNIX_TIMES_S[0] <= typical * unit < UNIX_TIMES_S[1]), None)


def _mooncake_unit_s(times: Values) -> float:
    """Mooncake has whole milliseconds. Alibaba's traces use the same names for seconds with three decimals."""
    if not len(fractions := np.flatnonzero(times % 1)):
        return 1e-3
    span = float(np.ptp(times))
    implausible_as_ms = span < 60_000 or len(times) > span  # under a minute, or over a thousand requests a second
    if implausible_as_ms and np.allclose(times, times.round(3), rtol=0, atol=1e-7):
        return 1.0
    problem = "may be in seconds or in milliseconds. Name the column timestamp_s or timestamp_ms"
    raise BadCell(int(fractions[0]), problem, str(times[fractions[0]]))


def refuse_time_series(rows: TraceRows, times_s: Values) -> None:
    """A dashboard exports a row for each step of time. Taken for requests, its rows give a rate that is far too low."""
    if "rate" not in rows.layout.names and (times_s.max() < UNIX_TIMES_S[0] or np.ptp(times_s) < 60 * len(times_s) / 2):
        return
    gaps_s = np.diff(np.unique(times_s.round(3))).round(3)
    if len(gaps_s) < 2:
        return
    step_s, one_row_a_step = float(np.median(gaps_s)), len(gaps_s) + 1 == len(times_s)
    if step_s < (1 if one_row_a_step else 5) or np.mean(gaps_s == step_s) < 0.8:
        return
    if rate := rows.layout.names.get("rate"):
        # A load generator may log its constant rate, or a count of 1, beside each request.
        if len(rows.rates) == 1 and number(*rows.rates) in (1, round(1 / step_s, 6)):
            return
        evidence, way_out = f' and a column "{rate}"', f'remove "{rate}"'
    elif one_row_a_step and len(gaps_s) >= 24 and not (times_s % 60).any():
        evidence, way_out = ", on the minute", "write the times as seconds from the first"
    else:
        return
    raise InputError(
        f"{rows.path} has a row every {format_seconds(step_s)}{evidence}, so it is a dashboard's history. "
        "A trace needs a row for each request: export the gateway's log, record one with `perwatt route --record`, "
        f"or give --rate, --prompt-tokens and --output-tokens. If each row is one request, {way_out}."
    )


def without_strays(times_s: Values) -> slice:
    """Of sorted times, all but the few at either end that lie further from the rest than the rest lasts."""
    few = min(max(3, len(times_s) // 1000), len(times_s) // 30)
    if not few:
        return slice(0, len(times_s))
    gaps = np.flatnonzero(np.diff(times_s) > max(LONG_GAP_S, times_s[-1 - few] - times_s[few])) + 1
    return slice(int(gaps[gaps <= few].max(initial=0)), int(gaps[gaps >= len(times_s) - few].min(initial=len(times_s))))
