"""Prometheus's HTTP API, which Thanos, Mimir and VictoriaMetrics share.

It is someone's production server, so queries go one at a time, each reply has a bounded size, and a few failures end
the reading.
"""

import math
import os
import re
import time
from collections.abc import Iterator, Sequence
from typing import Any, TypeVar
from urllib.parse import urlencode

import msgspec
import numpy as np
from msgspec import Raw, Struct, field
from msgspec.structs import replace
from numpy.typing import NDArray

from perwatt.audit.selector import Matcher, format_matchers
from perwatt.audit.series import Grid, Labels, Period, Reading, Series, Values
from perwatt.host.secrets import redactor, secrets_within
from perwatt.net.http import UNREACHABLE, address_of, as_object, fetch
from perwatt.net.loop import run_to_end
from perwatt.records.errors import InputError, PerwattError
from perwatt.records.secret import Secret

TOKEN_VARIABLE, TENANT_VARIABLE = "PROMETHEUS_TOKEN", "PROMETHEUS_TENANT"
MOST_POINTS = 11_000  # of one series: Prometheus refuses more
MOST_POINTS_A_REPLY = 500_000  # about 15 MB
MOST_QUERIES, MOST_FAILURES = 400, 8
MOST_SERIES = 20_000  # of replicas, or of their ranks, over the whole period
TIMEOUT_S = 30.0
PAUSE_S = 1.0  # after a failure
SURVEY_STEPS = 200
PRESENT_SCRAPES = 4  # A target that has missed so many is gone.

T = TypeVar("T")
_PASTED_PATH = re.compile(r"/(api(/v1(/.*)?)?|graph|query|targets|vmui)$")
_TOO_MUCH = re.compile(r"too many|exceed|limit|timed? ?out|deadline|cancel", re.IGNORECASE)
_POINTS = msgspec.json.Decoder(list[tuple[float, float]], strict=False)  # Values come as text.


class Row(Struct):
    metric: Labels
    values: Raw

    def points(self) -> NDArray[np.float64]:
        """A row of times and a row of values, without those that are not finite."""
        points = np.array(_POINTS.decode(self.values), np.float64).reshape(-1, 2)
        finite: NDArray[np.float64] = points[np.isfinite(points).all(axis=1)].T
        return finite


class Matrix(Struct):
    result: list[Row]


class Reply(Struct):
    status: str
    data: Raw = Raw(b"null")
    warnings: list[str] | None = None
    is_partial: bool = field(default=False, name="isPartial")  # VictoriaMetrics's way to say it

    @property
    def missing_data(self) -> list[str]:
        """Prometheus 2 puts its remarks on a query among the warnings too."""
        warnings = [text for text in self.warnings or [] if not text.startswith("PromQL ")]
        return warnings or ["a storage node did not answer"] * self.is_partial


class _Failed(Exception):
    """A query that may succeed later, or for a shorter time."""


class Prometheus:
    def __init__(self, url: str, since_s: float) -> None:
        token, tenant = (_header_value(name) for name in (TOKEN_VARIABLE, TENANT_VARIABLE))
        address = address_of(url, token := token.removeprefix("Bearer "))
        self._redactor = redactor([Secret(TOKEN_VARIABLE, token), *secrets_within([url])])
        headers = address.headers | ({"X-Scope-OrgID": tenant} if tenant else {})
        self._address = replace(address, root=_PASTED_PATH.sub("", address.root), query="", headers=headers)
        self._own_query = address.query.replace("?", "&", 1)
        self.name = f"{address.headers['Host']}{self._address.root}"
        self.warnings: list[str] = []
        self.queries = self._failures = 0
        self._series, self._scrape_s = 1, 1.0
        self._end_s = math.floor(time.time())
        self._start_s = self._end_s - math.ceil(since_s)
        # The first query is a cheap one, so a failure here is no matter of size.
        self.metrics = set(self._ask("label/__name__/values", self._times(), list[str], tries=2))

    def find_period(self, names: Sequence[str], only: Sequence[Matcher]) -> Period | None:
        """Count the scrapes in coarse steps, and again in finer ones if they fill only a small part of the time."""
        while True:
            grid, counts = self._survey(names, only, self._end_s - self._start_s)
            if not counts.any():
                return None
            if len(counts) > MOST_SERIES:
                raise InputError(f"{self.name} has over {MOST_SERIES:,} engine series. Choose some with --match.")
            first, last = np.flatnonzero(counts.any(axis=0))[[0, -1]]
            self._start_s = max(self._start_s, int(grid.ends_s[first]) - grid.step_s)
            self._end_s = int(grid.ends_s[last])
            if grid.step_s == 1 or last - first >= grid.count // 4:
                break
        self._series, self._scrape_s = len(counts), _scrape_s(counts, grid.step_s)
        # The period must not outlast the last scrape, or some replicas would seem to have gone before its end.
        tail, counts = self._survey(names, only, grid.step_s)
        end_s = int(tail.ends_s[counts.any(axis=0)][-1]) - tail.step_s if counts.any() else self._end_s - grid.step_s
        return Period(self._start_s, end_s, self._scrape_s, 2 * self._scrape_s)

    def _survey(self, names: Sequence[str], only: Sequence[Matcher], length_s: int) -> tuple[Grid, Values]:
        """A row for each series, with its scrapes in each step of so much time before the end."""
        step_s = math.ceil(length_s / SURVEY_STEPS)
        count = math.ceil(length_s / step_s)
        grid = Grid(self._end_s - count * step_s, step_s, count)
        query = " or ".join(f"count_over_time({_selector(name, only)}[{step_s}s])" for name in names)
        return grid, np.nan_to_num([series.values for series in self._range(query, grid)])

    def labels(self, name: str, only: Sequence[Matcher]) -> list[Labels]:
        return self._ask("series", {"match[]": _selector(name, only), **self._times()}, list[Labels], tries=3)

    def read(
        self, reading: Reading, names: Sequence[str], only: Sequence[Matcher], by: Sequence[str], grid: Grid
    ) -> list[Series]:
        # A rate needs the scrape before its step, or it would miss what happened between two steps.
        function, window_s = {
            "rate": ("rate", grid.span_s + self._scrape_s),
            "mean": ("avg_over_time", grid.span_s),
            "last": ("last_over_time", PRESENT_SCRAPES * self._scrape_s),
        }[reading]
        sums = (f"sum by({','.join(by)})({function}({_selector(n, only)}[{math.ceil(window_s)}s]))" for n in names)
        return self._range(" or ".join(sums), grid) if names else []

    def _times(self) -> dict[str, Any]:
        return {"start": self._start_s, "end": self._end_s}

    def _range(self, query: str, grid: Grid) -> list[Series]:
        found: dict[tuple[tuple[str, str], ...], Values] = {}
        for row in self._rows(query, grid):
            try:
                times_s, numbers = row.points()
            except msgspec.DecodeError:
                raise self._not_prometheus() from None
            steps = np.rint((times_s - grid.start_s) / grid.step_s).astype(int) - 1
            inside = (steps >= 0) & (steps < grid.count)
            found.setdefault(tuple(sorted(row.metric.items())), grid.blank())[steps[inside]] = numbers[inside]
        return [Series(dict(labels), values) for labels, values in found.items()]

    def _rows(self, query: str, grid: Grid) -> Iterator[Row]:
        """The grid is read in parts, and a part that fails is asked for again in halves."""
        size, done, ends_s = min(MOST_POINTS, max(100, MOST_POINTS_A_REPLY // self._series)), 0, grid.ends_s
        while done < grid.count:
            part = ends_s[done : done + size]
            times = {"start": part[0], "end": part[-1], "step": grid.step_s, "timeout": f"{TIMEOUT_S:.0f}s"}
            try:
                yield from self._ask_once("query_range", {"query": query, **times}, Matrix).result
                done += len(part)
            except _Failed as failure:
                self._count_failure(failure, is_last=False)
                size = (len(part) + 1) // 2

    def _ask(self, path: str, parameters: dict[str, Any], kind: type[T], *, tries: int) -> T:
        while True:
            try:
                return self._ask_once(path, parameters, kind)
            except _Failed as failure:
                self._count_failure(failure, is_last=not (tries := tries - 1))

    def _count_failure(self, failure: _Failed, *, is_last: bool) -> None:
        self._failures += 1
        if is_last or self._failures >= MOST_FAILURES:
            raise PerwattError(f"{self.name} {failure}; try later, with a shorter --since, or with --match.") from None
        time.sleep(PAUSE_S)

    def _ask_once(self, path: str, parameters: dict[str, Any], kind: type[T]) -> T:
        reply = self._get(path, parameters)
        if reply.missing_data and not self.warnings:  # Once a second try has not helped, no more are spent.
            reply = self._get(path, parameters)
        self.warnings += [
            self._quoted(text) for text in reply.missing_data[:1] if self._quoted(text) not in self.warnings
        ]
        try:
            return msgspec.json.decode(b"[]" if reply.data == Raw(b"null") else reply.data, type=kind)
        except (msgspec.DecodeError, RecursionError):
            raise self._not_prometheus() from None

    def _get(self, path: str, parameters: dict[str, Any]) -> Reply:
        if self.queries >= MOST_QUERIES:
            raise PerwattError(f"This would take over {MOST_QUERIES} queries; give a shorter --since, or --match.")
        self.queries += 1
        target = f"/api/v1/{path}?{urlencode(parameters)}{self._own_query}"
        try:
            call = run_to_end(fetch(self._address, target, timeout_s=1.1 * TIMEOUT_S))
        except TimeoutError:
            raise _Failed(f"gave no answer in {TIMEOUT_S:.0f} s") from None
        if call.status == UNREACHABLE:
            raise InputError(f"No answer from {self.name}: {call.fault}.")
        if call.fault:
            raise _Failed(call.fault.removeprefix("the server "))
        if call.status != 200:
            raise self._refusal(call.status, bytes(call.body))
        try:
            reply = msgspec.json.decode(call.body, type=Reply)
        except (msgspec.DecodeError, RecursionError, UnicodeDecodeError):
            raise self._not_prometheus() from None
        if reply.status != "success":
            raise self._refusal(call.status, bytes(call.body))
        return reply

    def _refusal(self, status: int, body: bytes) -> Exception:
        cause = self._quoted(str(as_object(body).get("error") or ""))
        if status in (401, 403):
            sent = "Authorization" in self._address.headers
            way_out = (
                f"check {TOKEN_VARIABLE} or the URL's login" if sent else f"set {TOKEN_VARIABLE} to a bearer token"
            )
            way_out = f"set {TENANT_VARIABLE} to your tenant" if b"org id" in body[:200].lower() else way_out
            return InputError(f"{self.name} refused the query with HTTP {status}; {way_out}.")
        if status == 429 or (status >= 500 and status != 501) or _TOO_MUCH.search(cause):
            return _Failed(f"answered HTTP {status}" + (f' ("{cause}")' if cause else ""))
        if cause and status in (200, 400, 422):
            return InputError(f'{self.name} refused the query: "{cause}".')
        return self._not_prometheus(status)

    def _quoted(self, text: str) -> str:
        """The server's own words, which may repeat the token."""
        return " ".join(self._redactor.quotation(text[:4000]).split())[:200].rstrip(".")

    def _not_prometheus(self, status: int = 200) -> InputError:
        what = {2: "gave another kind of reply", 3: "redirects, perhaps to a login"}.get(status // 100)
        return InputError(
            f"{self.name} is not Prometheus's HTTP API (it {what or f'answered HTTP {status}'}); "
            "give the address that comes before /api/v1, such as http://prometheus:9090 or http://mimir/prometheus."
        )


def _header_value(variable: str) -> str:
    value = os.environ.get(variable, "").strip()
    if not (value.isascii() and value.isprintable()):
        raise InputError(f"{variable} holds a character that no header can carry.")
    return value


def _selector(name: str, only: Sequence[Matcher]) -> str:
    return f"{name}{{{format_matchers(only)}}}" if only else name


def _scrape_s(counts: NDArray[np.floating], step_s: int) -> float:
    """From each series' count of scrapes in each step. Where jobs differ, the slowest one decides."""
    intervals_s = []
    for row in counts:
        if len(scraped := np.flatnonzero(row)) > 2:
            if row.max() > 2:
                whole = row[np.abs(row - np.median(row[scraped])) <= 1]  # steps with no gap in them
                intervals_s.append(step_s / float(whole[whole > 0].mean() if whole.any() else row.max()))
            else:  # The steps are about as short as the interval, or shorter.
                intervals_s.append(step_s * float(np.median(np.diff(scraped)) / row[scraped].mean()))
    return max(1, round(np.quantile(intervals_s, 0.9))) if intervals_s else max(1, round(step_s / float(counts.max())))
