"""What a column holds, from the name that `dmon`, `--query-gpu` or a home-made logger gives it."""

import re
from collections.abc import Callable
from typing import Any, NamedTuple

from perwatt.doctor.parsers.readings import MIB, SCALES, number
from perwatt.doctor.parsers.smi_query import bus_id, event_named, is_active
from perwatt.gpu.dcgm_series import READING_OF
from perwatt.gpu.nvml import event_names

READINGS = (
    "power_w",
    "sm_clock_mhz",
    "utilization_pct",
    "temperature_c",
    "memory_utilization_pct",
    "memory_used_bytes",
)

# A name is reduced to its words, without units. Where two columns hold one field, the earlier pattern wins.
_GPU, _MEAN, _ZONE = "(?:gpu )?", "(?:avg |average |mean |current )?", "(?:unix|epoch|wall|utc|local|iso)"
_NAMES = [
    ("date", "date"),
    ("time", f"(?:{_ZONE} )?(?:time ?stamp|date ?time|time|ts|t|epoch|unix)(?: {_ZONE})?"),
    ("time", "elapsed(?: time)?|seconds|secs?|s"),
    ("index", f"{_GPU}(?:index|idx|id|num)|gpu|device|card"),
    ("uuid", f"{_GPU}uuid"),
    ("bus", "(?:pci |gpu )bus id"),
    ("name", f"{_GPU}name"),
    ("host", "host ?(?:name)?|node|machine"),
    ("power_w", f"{_GPU}{_MEAN}(?:power|pwr)(?: ?draw| usage)?(?: average| avg| gpu)?|{_GPU}(?:watts?|w|draw)"),
    ("power_w", "power draw instant"),
    ("power_limit_w", "enforced power limit"),
    ("power_limit_w", "(?:power|pwr) (?:limit|cap)|limit|cap"),
    ("default_power_limit_w", "power default limit"),
    ("min_power_limit_w", "power min limit"),
    ("max_power_limit_w", "power max limit"),
    ("sm_clock_mhz", "clocks? (?:current )?sm|sm ?(?:clocks?|clk|mhz)|pclk"),
    ("sm_clock_mhz", "clocks (?:current )?gr(?:aphics)?"),
    ("sm_clock_mhz", "(?:(?:gpu|core|graphics|gfx|gr) )?(?:clock|clk|freq(?:uency)?|mhz)"),
    ("max_sm_clock_mhz", "clocks max (?:sm|gr(?:aphics)?)|max (?:sm )?clock"),
    ("temperature_c", f"{_GPU}temp(?:erature)?(?: gpu)?|gtemp|gpu t"),
    ("utilization_pct", f"{_GPU}(?:util(?:i[sz]ation)?|usage|load)(?: gpu)?|(?:gpu|gfx) pct|gfx util|sm(?: util)?"),
    ("memory_utilization_pct", "utilization memory|mem(?:ory)? util(?:i[sz]ation)?|mem"),
    ("memory_used_bytes", "(?:mem(?:ory)?|vram|fb) used|fb|vram|mem(?:ory)? [mg]i?b"),
    ("memory_bytes", "(?:mem(?:ory)?|vram) total"),
    ("event_mask", "clocks (?:event|throttle) reasons active|throttle(?: reasons?)?"),
    ("pviol", "pviol"),
    ("tviol", "tviol"),
]  # fmt: skip
_PATTERNS = [(field, re.compile(pattern)) for field, pattern in _NAMES]
_UNITS = {"w", "mw", "kw", "watts", "mhz", "ghz", "c", "degc", "celsius", "pct", "percent", "mb", "mib", "gb", "gib"}
_UNITS |= {"s", "sec", "seconds", "ms", "us"}
# A log of several GPUs or machines side by side: gpu0_power, gpu1_power, or head_w, worker_w.
_OWNER = re.compile(r"\b(?:gpu ?(\d{1,3})|(head|worker(?: ?\d+)?|(?:node|spark|host) ?\d+))\b")
_FIELD_OF_UNIT = {"W": "power_w", "Hz": "sm_clock_mhz", "°C": "temperature_c", "%": "utilization_pct"}


class Column(NamedTuple):
    field: str  # of GpuSample or GPU, or `event:NAME`, `total:NAME`, `time`, `date`
    rank: int
    unit: str = ""
    owner: tuple[str, Any] | None = None  # such as ("index", 0)


def column_named(name: str) -> Column | None:
    text = " ".join(
        re.findall(r"[a-z0-9]+", re.sub(r"(?<=[a-z]{2})(?=[A-Z][a-z])", " ", name[:100]).replace("%", " pct").lower())
    )
    if event := event_named(text):
        return Column(f"{'total' if 'counters' in text or text.endswith(' us') else 'event'}:{event}", 0)
    owner = None
    if found := _OWNER.search(text):
        owner = ("index", int(found[1])) if found[1] else ("host", found[2])
        text = " ".join(_OWNER.sub("", text).split())
    stem, _, unit = text.rpartition(" ")
    for candidate in (text, stem) if unit in _UNITS else (text,):
        for rank, (field, pattern) in enumerate(_PATTERNS):
            if pattern.fullmatch(candidate):
                return Column(field, rank, unit if unit in _UNITS else "", owner)
    return None


def panel_columns(names: list[str], first_row: list[str]) -> list[tuple[int, Column]]:
    """The columns of a table with the time, and one quantity for each GPU. Empty if that is not clear."""
    time = next((place for place, name in enumerate(names) if name.strip().lower() == "time"), 0)
    remarks = {place for place, cell in enumerate(first_row) if cell.strip() and not re.search(r"\d", cell)}
    places = [place for place, name in enumerate(names) if name.strip() and place != time and place not in remarks]
    fields = {_panel_field(names[place], first_row[place]) for place in places if first_row[place].strip()}
    if len(fields) != 1 or (field := fields.pop()) is None:
        return []
    numbers = [int(found[1]) for place in places if (found := re.search(r"gpu\W{0,3}(\d{1,3})\b", names[place], re.I))]
    if field != "power_w" and len(numbers) < len(places):  # Many things have a percentage or a temperature.
        return []
    indexes = numbers if len(set(numbers)) == len(places) else range(len(places))
    gpus = [(place, Column(field, 0, owner=("index", index))) for place, index in zip(places, indexes, strict=True)]
    return [(time, Column("time", 0)), *gpus]


def _panel_field(name: str, cell: str) -> str | None:
    if (series := re.match(r"DCGM_FI_\w+", name)) and series[0] in READING_OF:
        field, factor = READING_OF[series[0]]
        return field if factor == 1 and field in READINGS else None
    unit = re.fullmatch(r"[\d.,]+ ?(k?W|[MG]Hz|°C|%)", cell.strip())
    return _FIELD_OF_UNIT[unit[1].lstrip("kMG")] if unit else None


def cell_reader(column: Column, comma_separated: bool) -> Callable[[str], Any]:
    """From a cell's text to its value, or to None."""
    field, scale = column.field, SCALES.get(column.unit, 1)
    # No GPU runs at 1.980 MHz, but one may well draw 47.125 W.
    thousands = ",." if field.endswith(("_mhz", "_bytes")) and scale == 1 else "," if comma_separated else ""

    def quantity(cell: str) -> float | None:
        value = number(cell, thousands)
        # A unit in the cell has been applied already.
        return value * scale if value and scale != 1 and not cell.strip()[-1].isalpha() else value

    if field in ("uuid", "name", "host", "bus"):
        return lambda cell: (
            None if not (text := cell.strip(' "')) or "N/A" in text else bus_id(text) if field == "bus" else text
        )
    if field == "index":
        return lambda cell: (
            int(found[1]) if (found := re.fullmatch(r'[\s"]*(?:gpu ?)?(\d{1,4})(?:\.0)?[\s"]*', cell, re.I)) else None
        )
    if field == "event_mask":
        return _events_in
    if field.startswith("event:"):
        return is_active
    if field.endswith("_bytes"):
        return lambda cell: None if (mib := quantity(cell)) is None else int(mib * MIB)
    return quantity


def _events_in(cell: str) -> tuple[str, ...] | None:
    if not re.fullmatch(r"0x[0-9a-f]{1,16}", text := cell.strip(' "').lower()):
        return None
    return event_names(int(text, 16))
