"""Saved scrapes of dcgm-exporter, one after another."""

from msgspec.structs import asdict, replace

from perwatt.captures.host_cards import HostCards
from perwatt.captures.scrape_reader import ScrapeReader
from perwatt.gpu.dcgm import parse_dcgm


class DcgmScrapes(ScrapeReader):
    kind = "dcgm-exporter"

    def __init__(self, host_cards: HostCards) -> None:
        super().__init__()
        self._cards = host_cards

    def series_of(self, line: str) -> str | None:
        return line.rpartition("}")[0] if line.startswith("DCGM_FI_") else None

    def read(self, text: str, t_s: float) -> None:
        for card, sample in parse_dcgm(text, ""):
            facts = {name: value for name, value in asdict(card).items() if value not in ("", "unknown")}
            self._cards.add(self._cards.slot(facts), replace(sample, t_s=t_s))
