"""Saved replies of Prometheus's `query_range`. The sums and rates that Prometheus would work out are done here."""

import codecs
import math
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

import msgspec
import numpy as np
from numpy.typing import NDArray

from perwatt.audit.prometheus import Matrix, Reply
from perwatt.audit.selector import Matcher
from perwatt.audit.series import Grid, Labels, Period, Reading, Series, Values, added
from perwatt.net.http import as_object
from perwatt.records.errors import InputError

MAX_MB = 512
HOW_TO_SAVE = 'Save the raw series, with the query {__name__=~"(vllm|sglang)[:_].*|DCGM_FI_DEV_.*"}.'

Points = NDArray[np.float64]  # a row of times and a row of values
Key = tuple[tuple[str, str], ...]


class SavedReplies:
    def __init__(self, paths: Sequence[Path], since_s: float | None) -> None:
        """Files may hold different metrics, or different times. `since_s` counts back from the last sample."""
        self.name = paths[0].name if len(paths) == 1 else f"{paths[0].name} and the other files"
        self.warnings: list[str] = []
        self._since_s, self._scrape_s = since_s or math.inf, 1.0
        self._series: defaultdict[str, dict[Key, Points]] = defaultdict(dict)
        for path in paths:
            for labels, points in self._rows(path):
                series, key = self._series[labels.pop("__name__", "")], tuple(sorted(labels.items()))
                joined = np.hstack([series[key], points]) if key in series else points
                series[key] = joined[:, np.unique(joined[0], return_index=True)[1]]
        self.metrics = set(self._series) - {""}
        if self._series and not self.metrics:
            raise InputError(f"{self.name} holds sums or rates, which have lost their metrics' names. {HOW_TO_SAVE}")

    def _rows(self, path: Path) -> list[tuple[Labels, Points]]:
        try:
            if path.stat().st_size > MAX_MB << 20:
                raise InputError(f"{path} is larger than the limit of {MAX_MB} MB. Save it with a longer step.")
            data = path.read_bytes().removeprefix(codecs.BOM_UTF8)
        except OSError as error:
            raise InputError(f"{path}: {error.strerror}. A Prometheus's URL begins with http://.") from None
        try:
            reply = msgspec.json.decode(data, type=Reply)
            if reply.status != "success":
                raise InputError(f"{path} holds an error in place of data: {as_object(data).get('error')!s:.200}")
            rows = [(row.metric, row.points()) for row in msgspec.json.decode(reply.data, type=Matrix).result]
        except (msgspec.DecodeError, RecursionError, UnicodeDecodeError) as error:
            raise InputError(f"{path} is not a reply of /api/v1/query_range in UTF-8: {error}. {HOW_TO_SAVE}") from None
        self.warnings += [text[:200] for text in reply.missing_data[:1]]
        return [(labels, points) for labels, points in rows if points.size]

    def find_period(self, names: Sequence[str], only: Sequence[Matcher]) -> Period | None:
        times = [points[0] for name in names for _, points in self._selected(name, only) if points.shape[1] > 1]
        if not times:
            return None
        self._scrape_s = max(1, round(float(np.quantile([np.median(np.diff(each)) for each in times], 0.9))))
        end_s = max(each[-1] for each in times)
        start_s = max(min(each[0] for each in times), end_s - self._since_s)
        return Period(start_s, end_s, self._scrape_s, self._scrape_s)

    def labels(self, name: str, only: Sequence[Matcher]) -> list[Labels]:
        return [labels for labels, _ in self._selected(name, only)]

    def read(
        self, reading: Reading, names: Sequence[str], only: Sequence[Matcher], by: Sequence[str], grid: Grid
    ) -> list[Series]:
        found: dict[Key, Values] = {}
        for name in names:
            sums: dict[Key, Values] = {}
            for labels, points in self._selected(name, only):
                key = tuple((label, labels[label]) for label in by if label in labels)
                sums[key] = added(sums.get(key, grid.blank()), self._on_grid(reading, points, grid))
            for key, values in sums.items():
                found[key] = np.where(np.isnan(found[key]), values, found[key]) if key in found else values
        return [Series(dict(key), values) for key, values in found.items() if not np.isnan(values).all()]

    def _selected(self, name: str, only: Sequence[Matcher]) -> list[tuple[Labels, Points]]:
        series = ((dict(key), points) for key, points in self._series[name].items())
        return [(labels, points) for labels, points in series if all(matcher.accepts(labels) for matcher in only)]

    def _on_grid(self, reading: Reading, points: Points, grid: Grid) -> Values:
        (times_s, values), ends_s = points, grid.ends_s
        starts_s = ends_s - (1.5 * self._scrape_s if reading == "last" else grid.span_s)
        first, past = np.searchsorted(times_s, starts_s, "right"), np.searchsorted(times_s, ends_s, "right")
        if reading == "last":
            result = values[past - 1]
        elif reading == "mean":
            totals = np.cumsum([0, *values])
            result = (totals[past] - totals[first]) / np.maximum(past - first, 1)
        else:
            steps = np.diff(values, prepend=values[0])
            totals = np.cumsum(np.where(steps < 0, values, steps))  # A counter that fell began again from zero.
            result = (np.interp(ends_s, times_s, totals) - np.interp(starts_s, times_s, totals)) / grid.span_s
        return np.where(past > first, result, np.nan).astype(np.float32)
