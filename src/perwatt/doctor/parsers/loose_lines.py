"""Readings without a header, known by their labels or units: `12:00:01 power=47.1W util=96%`, or `0, 47.12 W, 96 %`."""

import re
from collections import defaultdict
from typing import Any

from perwatt.doctor.parsers.columns import READINGS, Column, cell_reader, column_named
from perwatt.doctor.parsers.gathered import Gathered, Reader
from perwatt.doctor.parsers.host_gpus import Slot
from perwatt.doctor.parsers.readings import moment
from perwatt.inputs.times import on_nearest_day
from perwatt.records.gpu import GpuSample

_TIME = re.compile(
    r"\[?((?:\d{4}[-/]\d\d[-/]\d\d[T ]|\w{3} \w{3} +\d\d? )?"
    r"\d\d:\d\d:\d\d(?:\.\d+)?(?:Z|[-+]\d\d:?\d\d|(?: [A-Z]{3,4})? \d{4}\b)?|\d{10}(?:\.\d+)?\b)\]?"
)
_FIGURE = re.compile(
    r"(?:(?<![\w.])([a-z][\w.]{0,30}) ?[=:] *)?(?<![\w.])(\d+(?:\.\d+)?) ?(mw|w|[mg]hz|%|°?c|[mg]i?b)?(?![\w.])", re.I
)
_TELLING = re.compile(r"\d ?(?:W|MHz)\b|(?:power|pwr|watts|clock|clk)\w* ?[=:] *\d", re.I)
# What a unit stands for the first time that it turns up in a line, and the second.
_BY_UNIT = {
    "w": ("power_w", "power_limit_w"),
    "mhz": ("sm_clock_mhz",),
    "%": ("utilization_pct", "memory_utilization_pct"),
    "c": ("temperature_c",),
    "mib": ("memory_used_bytes", "memory_bytes"),
}
_GPU_NAME = re.compile(r"(?:NVIDIA|Tesla) [\w -]{2,40}")
_INDEX = re.compile(r"^[ ,]*(\d{1,2})(?:,|(?= +[\d.]+ ?W\b))|\bgpu ?(\d{1,2})\b(?! ?%)", re.I)
MOST_OTHER_WORDS = 3
OVERSHOOT = 1.03  # A GPU draws this much over its limit only for moments.


class LooseLines(Reader):
    kind = "power log"

    def __init__(self, gathered: Gathered) -> None:
        super().__init__(gathered)
        self._t_s = 0.0
        self._second_watts: defaultdict[Slot, set[float]] = defaultdict(set)

    def take(self, line: str) -> bool:
        if len(line) > 300 or line.startswith(("|", "<")) or " : " in line or not _TELLING.search(line):
            return False
        time = _TIME.match(line)
        rest = line[time.end() :] if time else line
        name, index = _GPU_NAME.search(rest), _INDEX.search(rest)
        rest = _GPU_NAME.sub("", rest)
        values = _figures(rest)
        words = [word for word in re.findall(r"[A-Za-z]{2,}", _FIGURE.sub("", rest)) if not column_named(word)]
        # A clock alone may be the memory's or the CPU's.
        telling = "power_w" in values or ("sm_clock_mhz" in values and (time or "utilization_pct" in values))
        if not telling or len(words) > (MOST_OTHER_WORDS if time else 0):
            return False
        if time and (t_s := moment(time[1])) is not None:
            self._t_s = on_nearest_day(t_s, self._t_s)
        facts = {"name": name and name[0].strip(), "index": index and int(index[1] or index[2])}
        facts |= {field: values[field] for field in ("index", "power_limit_w", "memory_bytes") if field in values}
        readings = {field: value for field, value in values.items() if field in READINGS}
        slot = self.gpus.slot(facts)
        self.gpus.add(slot, GpuSample(t_s=self._t_s if time else 0.0, **readings))
        if "power_limit_w" in values and not re.search(r"/|limit|cap", rest, re.I):
            self._second_watts[slot].add(values["power_limit_w"])
        return True

    def close(self) -> None:
        """A second figure in watts is the limit only if it behaves like one. It may be another GPU's draw."""
        for slot, watts in self._second_watts.items():
            if len(watts) > 1 or min(watts) % 5 or all((s.power_w or 0) > OVERSHOOT * min(watts) for s in slot.samples):
                slot.facts.pop("power_limit_w", None)
                self.gpus.notes.append("Lines without a header have a second figure in watts, which was left out.")


def _figures(text: str) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for label, digits, unit in _FIGURE.findall(text):
        by_unit = _BY_UNIT.get(unit.lower().lstrip("°"), ())
        column = column_named(label) if label else None
        if by_unit and (not label or (column and column.field not in by_unit)):
            column = next((Column(field, 0) for field in by_unit if field not in values), None)
        if column and column.field not in values:
            values[column.field] = cell_reader(column, False)(digits + unit)
    return {field: value for field, value in values.items() if value is not None}
