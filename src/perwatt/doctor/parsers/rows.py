"""Readings in rows under a header: `dmon`, `--query-gpu` CSV, and home-made logs."""

import csv
import re
from collections import defaultdict
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

from perwatt.doctor.parsers.columns import READINGS, Column, column_named, panel_columns
from perwatt.doctor.parsers.gathered import Gathered, Reader
from perwatt.doctor.parsers.host_gpus import Slot
from perwatt.doctor.parsers.readings import moment
from perwatt.doctor.parsers.row_layout import RowLayout
from perwatt.inputs.tables import SEPARATORS, split_line
from perwatt.inputs.times import on_nearest_day, step_between_dates
from perwatt.records.gpu import GpuSample

MOST_INTERLEAVED = 16
_HEADER_WORD = re.compile(r"power|pwr|watt|util|clock|clk|mhz|temp|\bsm\b|[_(\[]w\b", re.I)
_PANEL_HEADER = re.compile(r'"?time"? *[,;\t]|.{0,2000}[,;\t] *"?time"? *(?:[,;\t]|$)', re.I)
DMON, QUERY = "nvidia-smi dmon", "nvidia-smi --query-gpu"
_DMON_UNITS = re.compile(r"#\s*(Idx|YYYYMMDD|HH:MM:SS)\s")
_DETACHED_UNIT = re.compile(r"(?<=\d) (?=(?:W|°?C|MHz|%|[MG]i?B|Mb/s)(?:\s|$))")  # as amd-smi writes `741 W`
_SPREADSHEET_DAYS = re.compile(r"4[4-9]\d{3}[.,]\d{4,}")  # from 2020 to 2036
_DOTTED = re.compile(r"(?:power|utilization|clocks\w*|memory|temperature)\.[a-z]", re.I)


class Rows(Reader):
    def __init__(self, gathered: Gathered) -> None:
        super().__init__(gathered)
        self.kind, self._header, self._panel_header = "power log", "", ""
        self._layouts: list[RowLayout] = []
        self._separator: str | None = None
        self._width = 0
        self._time: list[int] = []
        self._t_s, self._time_text = 0.0, ""
        self._unassigned: list[tuple[Slot, GpuSample]] = []

    def take(self, line: str) -> bool:
        if line == self._header or (line[0] == "#" and _DMON_UNITS.match(line)):  # `dmon` repeats both
            return bool(self._layouts)
        if self._layouts and (cells := self._cells(line)) and self._take_row(cells):
            return True
        return self._take_header(line) or self._take_panel(line)

    def _take_panel(self, line: str) -> bool:
        """A dashboard's export names a GPU above each column, so only the first row's units say what it holds."""
        header, self._panel_header = self._panel_header, line if _PANEL_HEADER.match(line) else ""
        if not header:
            return False
        separator = max(SEPARATORS, key=header.count)
        try:
            names, cells = split_line(header, separator), split_line(line, separator)
        except csv.Error:
            return False
        if len(names) != len(cells) or not (found := panel_columns(names, cells)):
            return False
        self.close()
        self.kind, self._header, self._width, self._separator = "dashboard export", header, len(names), separator
        self._lay_out(found)
        return self._take_row(cells)

    def _cells(self, line: str) -> list[str] | None:
        try:
            cells = split_line(line, self._separator) if self._separator else line.split()
        except csv.Error:
            return None
        if self._separator is None and len(cells) > self._width:
            cells = _DETACHED_UNIT.sub("", line).split()
        if self._separator is None and len(cells) == self._width + 1 and len(self._time) == 1:
            place = self._time[0]  # a date and a time under one name
            cells[place : place + 2] = [" ".join(cells[place : place + 2])]
        # A short row was cut, perhaps inside a number.
        return (
            cells if len(cells) == self._width or (len(cells) > self._width and not any(cells[self._width :])) else None
        )

    def _take_header(self, line: str) -> bool:
        if len(line) > 20_000 or not _HEADER_WORD.search(line):
            return False
        separator = max(SEPARATORS, key=line.count) if any(mark in line for mark in SEPARATORS) else None
        text = line.lstrip("#")
        names = text.split(separator) if separator or column_named(text) is None else [text]
        if separator is None and len(names) > 1:
            names = re.sub(r" +(?=[(\[])", "", text).split()
        found = [(place, column) for place, name in enumerate(names) if (column := column_named(name))]
        figures = [c for _, c in found if c.field in READINGS or c.field.startswith(("event", "total"))]
        if not figures or re.search(r"=|: |:\d|\.$", line) or (separator is None and not _is_header(line, found)):
            return False
        self.close()
        self._header, self._width = line, len(names)
        self._separator = separator or ("," if len(names) == 1 else None)
        self.kind = DMON if line.startswith("#") and not separator else QUERY if _DOTTED.search(line) else "power log"
        self._lay_out(found)
        return True

    def _lay_out(self, found: list[tuple[int, Column]]) -> None:
        owners: defaultdict[tuple[str, Any] | None, dict[str, tuple[int, Column]]] = defaultdict(dict)
        for place, column in sorted(found, key=lambda pair: pair[1].rank):
            owners[column.owner].setdefault(column.field, (place, column))
        common = owners[None]
        self._time = [common[field][0] for field in ("date", "time") if field in common]
        self._time_text = ""
        self._in_ms = "time" in common and common["time"][1].unit == "ms"
        layouts = (RowLayout(columns, owner, self._separator == ",") for owner, columns in owners.items())
        self._layouts = [layout for layout in layouts if layout.has_figures]

    def _take_row(self, cells: list[str]) -> bool:
        if self._separator is None and cells[0][-1] == ":":  # `Value: 96%` has as many words as a narrow table
            return False
        if self._time:
            if cells[self._time[0]].strip(" :").isalpha():  # a spreadsheet's row of totals or means
                return False
            self._set_time(cells)
        taken = False
        for layout in self._layouts:
            sample = layout.sample(cells, self._t_s if self._time else 0.0)
            if sample and (slot := layout.slot(cells, self.gpus)):
                self.gpus.add(slot, sample)
                taken = True
                if not layout.names_gpu:
                    self._unassigned.append((slot, slot.samples.pop()))
        return taken

    def _set_time(self, cells: list[str]) -> None:
        text = cells[self._time[0]] if len(self._time) == 1 else f"{cells[self._time[0]]} {cells[self._time[1]]}"
        before, self._time_text = self._time_text, text.strip(' "')
        if not before and _SPREADSHEET_DAYS.fullmatch(self._time_text):
            self._time = []
            self.gpus.notes.append(
                f"A log's time {self._time_text} may count days, as a spreadsheet does, so its times were not used. "
                "Write them like 2024-02-01 18:15:46."
            )
        elif (step_s := step_between_dates(before, self._time_text)) is not None:
            self._t_s += step_s
        elif (t_s := moment(text)) is not None:
            if ":" in text:
                self._t_s = on_nearest_day(t_s, self._t_s)
            else:
                self._t_s = t_s / 1000 if self._in_ms and t_s < 1e9 else t_s

    def close(self) -> None:
        """Without an index column, `--query-gpu` lists the GPUs in turn, a few milliseconds apart."""
        rows, self._unassigned = self._unassigned, []
        gpus = _gpus_in_turn([sample.t_s for _, sample in rows[:200]]) if self._time else 1
        if len(rows) > 1 and not self._time and self.kind == QUERY:
            self.gpus.notes.append("A --query-gpu listing has no index and no timestamp, so it was read as one GPU.")
        slots: dict[tuple[int, int], Slot] = {}
        for place, (slot, sample) in enumerate(rows):
            if gpus > 1:
                key = (id(slot), place % gpus)
                slot = slots.get(key) or slots.setdefault(key, self.gpus.slot(slot.facts | {"index": place % gpus}))
            slot.samples.append(sample)


def _is_header(line: str, found: list[tuple[int, Column]]) -> bool:
    """Prose and the headings of `nvidia-smi -q` have words such as "power" between spaces too."""
    fields = {column.field for _, column in found}
    if column_named(line):
        return fields == {"power_w"}
    return len(found) >= len(line.split()) / 3 and ("time" in fields or not re.fullmatch(r"[A-Z]\w*( \w+)+", line))


def _gpus_in_turn(times: Sequence[float]) -> int:
    gaps = [later - earlier for earlier, later in pairwise(times)]
    longest = max(gaps[:MOST_INTERLEAVED], default=0)
    if longest < 0.03:  # one listing, or one GPU in a very fast loop
        return len(times) if 0 < len(times) <= MOST_INTERLEAVED and longest else 1
    starts = [0] + [place + 1 for place, gap in enumerate(gaps) if gap > min(0.25, longest / 2)]
    sizes = [later - earlier for earlier, later in pairwise(starts)]
    return sizes[0] if sizes and sizes.count(sizes[0]) > 0.9 * len(sizes) and any(0 < gap < 0.25 for gap in gaps) else 1
