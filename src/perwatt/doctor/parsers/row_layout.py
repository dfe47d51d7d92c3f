"""Where one GPU's figures stand in a row. A day's log has 700,000 rows, so what repeats is worked out once."""

from collections.abc import Callable
from functools import lru_cache
from operator import itemgetter
from typing import Any

from perwatt.doctor.parsers.columns import READINGS, Column, cell_reader
from perwatt.doctor.parsers.host_gpus import IDENTITY, HostGpus, Slot
from perwatt.doctor.parsers.smi_query import active_events
from perwatt.records.gpu import Gpu, GpuSample

_KEPT = 1 << 16
# `dmon -s v`: the percent of the time that power held the clock down, and whether heat did.
_VIOLATIONS = {"pviol": "sw_power_cap", "tviol": "sw_thermal"}


class RowLayout:
    def __init__(self, columns: dict[str, tuple[int, Column]], owner: tuple[str, Any] | None, commas: bool) -> None:
        def cells(wanted: Callable[[str], bool]) -> list[tuple[int, str, Callable[[str], Any]]]:
            chosen = [(place, column) for field, (place, column) in columns.items() if wanted(field)]
            return [(place, c.field, lru_cache(_KEPT)(cell_reader(c, commas))) for place, c in chosen]

        self._owner = dict([owner] if owner else [])
        self._readings = cells(lambda field: field in READINGS)
        self._facts = cells(lambda field: field == "bus" or field in Gpu.__struct_fields__)
        self._events = cells(lambda field: field.startswith(("event", "total:")) or field in _VIOLATIONS)
        self._gpu_key, self._event_key = (_picker([place for place, _, _ in c]) for c in (self._facts, self._events))
        self._slots: dict[object, Slot] = {}
        self._event_fields: dict[object, dict[str, Any]] = {}
        self.names_gpu = bool(owner) or any(field in columns for field in IDENTITY if field != "name")
        self.has_figures = bool(self._readings or self._events)

    def sample(self, cells: list[str], t_s: float) -> GpuSample | None:
        values = {}
        for place, field, read in self._readings:
            if (value := read(cells[place])) is not None:
                values[field] = value
        if self._events:
            if (fields := self._event_fields.get(key := self._event_key(cells))) is None:
                if len(self._event_fields) > _KEPT:
                    self._event_fields.clear()
                fields = _event_fields({field: read(cells[place]) for place, field, read in self._events})
                self._event_fields[key] = fields
            values |= fields
        return GpuSample(t_s=t_s, **values) if values else None

    def slot(self, cells: list[str], host_gpus: HostGpus) -> Slot | None:
        """None for a row of totals or of means, whose index is no number."""
        if (slot := self._slots.get(key := self._gpu_key(cells))) is None:
            facts = {field: read(cells[place]) for place, field, read in self._facts}
            if facts.get("index", 0) is not None:
                slot = self._slots[key] = host_gpus.slot(facts | self._owner)
        return slot


def _picker(places: list[int]) -> Callable[[list[str]], object]:
    return itemgetter(*places) if places else lambda _: None


def _event_fields(cells: dict[str, Any]) -> dict[str, Any]:
    """The fields of a sample that come from its clock events."""
    known = {field: value for field, value in cells.items() if value is not None}
    states = {field.removeprefix("event:"): value for field, value in known.items() if field.startswith("event:")}
    states |= {event: known[name] > 0 for name, event in _VIOLATIONS.items() if name in known}
    totals = {field.removeprefix("total:"): us / 1e6 for field, us in known.items() if field.startswith("total:")}
    fields = {"events": known.get("event_mask", active_events(states)), "event_totals_s": totals or None}
    return {field: value for field, value in fields.items() if value is not None}
