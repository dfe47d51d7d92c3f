"""Saved scrapes of dcgm-exporter, one after another."""

from msgspec.structs import asdict, replace

from perwatt.gpu.captures.rack import Rack
from perwatt.gpu.captures.values import date_line
from perwatt.gpu.dcgm import parse_dcgm

LONGEST_LINE = 5000


class DcgmScrapes:
    kind = "dcgm-exporter"

    def __init__(self, rack: Rack) -> None:
        self._rack = rack
        self._lines: dict[str, str] = {}
        self._t_s = self._next_s = 0.0

    def take(self, line: str) -> bool:
        if not line.startswith("DCGM_FI_") or len(line) > LONGEST_LINE:
            self._next_s = date_line(line) or self._next_s
            return False
        series = line.rpartition("}")[0]
        if series in self._lines:
            self.close()
        if not self._lines:
            self._t_s, self._next_s = self._next_s, 0.0
        self._lines[series] = line
        return True

    def close(self) -> None:
        for card, sample in parse_dcgm("\n".join(self._lines.values()), ""):
            facts = {name: value for name, value in asdict(card).items() if value not in ("", "unknown")}
            self._rack.add(self._rack.slot(facts), replace(sample, t_s=self._t_s))
        self._lines.clear()
