"""`nvidia-smi -q`, whole or in sections, as text or as XML. Pasting loses indentation, so none is relied on."""

import re
from typing import Any
from xml.etree import ElementTree

from perwatt.doctor.parsers.gathered import Gathered, Reader
from perwatt.doctor.parsers.readings import MIB, moment, number
from perwatt.records.gpu import GpuSample

# Names are compared by their letters alone, which makes those of the text and of the XML nearly the same.
_READINGS = {
    "powerdraw": "power_w",
    "averagepowerdraw": "power_w",
    "instantaneouspowerdraw": "instant_power_w",
    "instantpowerdraw": "instant_power_w",
    "gpucurrenttemp": "temperature_c",
    "gputemp": "temperature_c",
    "utilization.gpu": "utilization_pct",
    "utilization.gpuutil": "utilization_pct",
    "utilization.memory": "memory_utilization_pct",
    "utilization.memoryutil": "memory_utilization_pct",
    "clocks.sm": "sm_clock_mhz",
    "clocks.smclock": "sm_clock_mhz",
    "clocks.graphics": "graphics_clock_mhz",
}
_FACTS = {
    "powerlimit": "power_limit_w",
    "currentpowerlimit": "power_limit_w",
    "enforcedpowerlimit": "power_limit_w",
    "defaultpowerlimit": "default_power_limit_w",
    "minpowerlimit": "min_power_limit_w",
    "maxpowerlimit": "max_power_limit_w",
    "maxclocks.sm": "max_sm_clock_mhz",
    "maxclocks.smclock": "max_sm_clock_mhz",
}
_TEXTS = {"productname": "name", "gpuuuid": "uuid", "uuid": "uuid"}
_EVENTS = {
    "idle": "idle",
    "swpowercap": "sw_power_cap",
    "hwslowdown": "hw_slowdown",
    "syncboost": "sync_boost",
    "swtherm": "sw_thermal",
    "hwtherm": "hw_thermal",
    "hwpowerbrak": "power_brake",
}
_EVENT = re.compile(rf"(?:clocks(?:event|throttle)reasons?(?:counters)?)?(?:gpu)?({'|'.join(_EVENTS)})")
_NOT_LETTERS = re.compile(r"[^a-z]")
_GPU = re.compile(r"GPU ([0-9a-f]{4,8}:[0-9a-f]{2}:[0-9a-f]{2}\.\d)", re.I)
_PAIR = re.compile(r"([A-Za-z][\w .()/-]{0,70})\s*:\s+(.*)")
_BULLETS = "•·*-– "
LONGEST_LABEL = 60
_TIME_OF_DAY = re.compile(r"(?<![\d:])\d\d?:\d\d:\d\d(?![\d:])")
_RETYPED = [
    ("power_w", "power(?: draw| usage| consumption)?", "W"),
    ("utilization_pct", "(?:gpu[- ])?(?:util(?:i[sz]ation)?|usage|load)", "%"),
    ("temperature_c", "temp(?:erature)?", "(?:°|C)"),
    ("sm_clock_mhz", "(?:sm |core |graphics )?clock(?: speed)?", "MHz"),
]
_HEADING = re.compile(r"[A-Z][A-Za-z0-9 ]{2,50}")
# Headings inside a power section, which do not end it.
_INNER = ("gpuceilingpowerlimit", "gpubasepower")


def event_named(name: str) -> str | None:
    found = _EVENT.match(_NOT_LETTERS.sub("", name.lower()))
    return _EVENTS[found[1]] if found else None


def is_active(text: str) -> bool | None:
    state = re.match(r'[\s"]*(not )?active\b', text, re.I)
    return state and not state[1]


def active_events(states: dict[str, bool]) -> tuple[str, ...] | None:
    """An excerpt that leaves out the power cap must not read as if nothing held the clock down."""
    active = tuple(event for event, is_active in states.items() if is_active)
    return active if active or "sw_power_cap" in states else None


def bus_id(text: str) -> str:
    """Tools differ in how many digits they give the PCI domain."""
    return text.strip().lower()[-12:]


class _Listing(Reader):
    """What one listing says of one GPU at a time."""

    def __init__(self, gathered: Gathered) -> None:
        super().__init__(gathered)
        self.t_s, self.listed = 0.0, 0
        self.facts: dict[str, Any] = {}
        self.readings: dict[str, Any] = {}
        self.active: dict[str, bool] = {}
        self.totals: dict[str, float] = {}

    def start_listing(self, timestamp: str) -> None:
        self.close()
        self.t_s, self.listed, self.facts = moment(timestamp) or 0.0, 0, {}

    def start_gpu(self, bus: str) -> None:
        self.close()
        self.facts = {"bus": bus_id(bus), "index": self.listed}
        self.listed += 1

    def put(self, section: str, name: str, text: str) -> bool:
        """Whether the line meant anything."""
        if "module" in section or "memorypower" in section:
            return False
        if field := _READINGS.get(name) or _READINGS.get(f"{section}.{name}"):
            self._set(self.readings, field, number(text, "" if "power" in field else ","))
        elif field := _FACTS.get(name) or _FACTS.get(f"{section}.{name}"):
            self.facts[field] = number(text) or self.facts.get(field)
        elif section == "fbmemoryusage" and name in ("total", "used"):
            # The GPU's own figures follow those of its MIG slices.
            place, field = (self.facts, "memory_bytes") if name == "total" else (self.readings, "memory_used_bytes")
            place[field] = None if (mib := number(text)) is None else int(mib * MIB)
        elif name in _TEXTS:
            self.facts[_TEXTS[name]] = None if text == "N/A" else text
        elif (event := event_named(name)) and is_active(text) is not None:
            self._set(self.active, event, is_active(text))
        elif event and re.search(r"\d ?[uµ]s\b", text) and (micros := number(text, ",.")) is not None:
            self._set(self.totals, event, micros / 1e6)
        else:
            return False
        return True

    def _set(self, values: dict[str, Any], field: str, value: Any) -> None:
        if value is not None:
            if field in values:  # the same lines again, without a header: a later reading
                self.close()
                self.t_s = 0.0
            values[field] = value

    def close(self) -> None:
        readings = self.readings
        if any(value is not None for value in readings.values()) or self.active or self.totals:
            readings.setdefault("power_w", readings.pop("instant_power_w", None))
            readings.setdefault("sm_clock_mhz", readings.pop("graphics_clock_mhz", None))
            events = active_events(self.active)
            sample = GpuSample(t_s=self.t_s, events=events, event_totals_s=dict(self.totals) or None, **readings)
            self.gpus.add(self.gpus.slot(self.facts), sample)
        for values in (readings, self.active, self.totals):
            values.clear()


class QueryText(_Listing):
    kind = "nvidia-smi -q"
    _section = _label = ""

    def take(self, line: str) -> bool:
        if gpu := _GPU.fullmatch(line):
            self.start_gpu(gpu[1])
            self._section = ""
            return True
        if pair := _PAIR.fullmatch(line.lstrip(_BULLETS).replace("**", "").replace("`", "")):
            name = _NOT_LETTERS.sub("", pair[1].lower())
            if name == "timestamp":
                self.start_listing(pair[2])
                return False
            return self.put(self._section, name, pair[2]) or self._put_retyped(pair[1], pair[2])
        self._label = line[:LONGEST_LABEL]
        if len(line) < LONGEST_LABEL and (time := _TIME_OF_DAY.search(line)):  # "Second reading, at 15:15:14"
            self.close()
            self.t_s = moment(time[0]) or 0.0
        if not _HEADING.fullmatch(line):
            self._section = ""
        elif (name := _NOT_LETTERS.sub("", line.lower())) not in _INNER:
            self._section = name
        return False

    def _put_retyped(self, label: str, text: str) -> bool:
        """A reading as people retype it, or copy it from a dashboard, where its name may stand on the line above."""
        if "module" in self._section or "memorypower" in self._section:
            return False
        is_below = label.strip().lower() == "value"
        for field, name, unit in _RETYPED:
            if is_below:  # The copy may have run its unit into the next line.
                fits = re.search(f"{name}\\W*$", self._label, re.I)
            else:
                fits = re.fullmatch(f"(?:gpu )?{name} ?", label, re.I) and re.match(rf"[\d.,]+ ?{unit}", text, re.I)
            if fits and (value := number(text, ",." if unit == "MHz" else "")) is not None:
                self._set(self.readings, field, value)
                self._label = ""
                return True
        return False


class QueryXml(_Listing):
    """It keeps what came before a cut, and reads one document after another."""

    kind = "nvidia-smi -q -x"

    def __init__(self, gathered: Gathered) -> None:
        super().__init__(gathered)
        self._parser: ElementTree.XMLPullParser[ElementTree.Element] | None = None
        self._path: list[str] = []

    def take(self, line: str) -> bool:
        # The prolog is left out, and with it any entities that it defines.
        start = line.find("<nvidia_smi_log")
        if start >= 0 or (self._parser is None and line.startswith("<gpu id=")):
            self._parser, self._path = ElementTree.XMLPullParser(("start", "end")), []
        if self._parser is None or not line.startswith("<"):
            return False
        try:
            self._parser.feed(line[max(0, start) :])
            for event, element in self._parser.read_events():  # type: ignore[misc]
                assert isinstance(element, ElementTree.Element)
                self._see(event, element)
        except ElementTree.ParseError:
            self._path = []
        if not self._path:
            self._parser = None
        return True

    def _see(self, event: str, element: ElementTree.Element) -> None:
        if event == "start":
            self._path.append(_NOT_LETTERS.sub("", element.tag))
            if element.tag == "gpu":
                self.start_gpu(element.get("id", ""))
            return
        name, text = self._path.pop(), (element.text or "").strip()
        if name == "timestamp" and len(self._path) == 1:
            self.start_listing(text)
        elif text and self._path and "migdevices" not in self._path[:3]:
            self.put(self._path[-1], name, text)
        element.clear()
