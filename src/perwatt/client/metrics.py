"""The engines' own /metrics, sampled all through a run, off the thread that times the streams."""

import threading
from collections import defaultdict
from collections.abc import Sequence
from time import monotonic

from perwatt.engines.metrics import parse_metrics
from perwatt.net.http import Unreachable, address_of, call
from perwatt.records.engine import EngineHistory, EngineSample

EVERY_S = 0.5
TIMEOUT_S = 2.0
# A scrape costs an engine's front end some milliseconds, so one that answers slowly is asked less often.
MAX_BUSY_SHARE = 0.02
SLOWEST_EVERY_S = 2.0


def scrape(url: str, api_key: str | None = None, t_s: float = 0.0) -> dict[str, EngineSample]:
    """A sample for each data-parallel rank. Empty where the server has no metrics, or does not answer."""
    try:
        status, data = call(address_of(url, api_key), "/metrics", timeout_s=TIMEOUT_S)
    except Unreachable:
        return {}
    return parse_metrics(data.decode(errors="replace"), t_s) if status == 200 else {}


class MetricsSampler:
    """The first sample is from before the first request, and the last from after the last."""

    def __init__(self, urls: Sequence[str], api_key: str | None, origin: float) -> None:
        self._api_key, self._origin = api_key, origin
        self._samples: dict[str, dict[str, list[EngineSample]]] = {url: defaultdict(list) for url in urls}
        self._stopping = threading.Event()
        self._threads = [threading.Thread(target=self._follow, args=(url,), daemon=True) for url in self._samples]

    def start(self) -> None:
        for url, thread in zip(self._samples, self._threads, strict=True):
            self._sample(url)
            thread.start()

    def stop(self) -> None:
        self._stopping.set()

    def histories(self, wait_s: float) -> list[EngineHistory]:
        deadline = monotonic() + wait_s
        for thread in self._threads:
            thread.join(max(deadline - monotonic(), 0))
        return [
            EngineHistory(name=host if len(ranks) == 1 else f"{host} rank {rank}", samples=list(samples))
            for url, ranks in self._samples.items()
            for host in [address_of(url).headers["Host"] + address_of(url).root]
            for rank, samples in list(ranks.items())
        ]

    def _follow(self, url: str) -> None:
        pause_s = EVERY_S
        while not self._stopping.wait(pause_s):
            pause_s = min(max(self._sample(url) / MAX_BUSY_SHARE, EVERY_S), SLOWEST_EVERY_S)
        self._sample(url)

    def _sample(self, url: str) -> float:
        began = monotonic()
        for rank, sample in scrape(url, self._api_key, began - self._origin).items():
            self._samples[url][rank].append(sample)
        return monotonic() - began
