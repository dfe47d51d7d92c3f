"""The latency that the governor must keep. Limits mean what they mean in `tune`."""

from collections.abc import Iterable, Mapping

from msgspec import Struct

from perwatt.records.load import LatencyFigure

FIGURES = ("ttft", "tpot", "e2e")
FLAT_SHARE = 0.95
_SHARES = {"p50": 0.5, "p95": 0.95, "p99": 0.99, "max": 1.0}


class Slo(Struct, frozen=True):
    name: str  # such as ttft_p95
    seconds: float

    @property
    def figure(self) -> str:
        return self.name.partition("_")[0]

    @property
    def share(self) -> float:
        """Of the requests, which must be this fast."""
        return _SHARES[self.name.partition("_")[2]]


class Limits(Struct, frozen=True):
    slos: tuple[Slo, ...] = ()
    flat: tuple[str, ...] = FIGURES  # Their p95 may be at most `tolerance` above the server's own.
    tolerance: float = 0.1


def limits_of(slos: Iterable[Mapping[LatencyFigure, float | None]], tolerance: float) -> Limits:
    """From the SLOs of each class. A server's metrics don't tell classes apart, so the strictest holds for all."""
    seconds: dict[str, float] = {}
    flat = set()
    for slo in slos:
        flat |= {figure for figure in FIGURES if f"{figure}_p95" not in slo}
        seconds |= {name: min(limit, seconds.get(name, limit)) for name, limit in slo.items() if limit is not None}
    return Limits(
        tuple(Slo(*each) for each in sorted(seconds.items())), tuple(f for f in FIGURES if f in flat), tolerance
    )
